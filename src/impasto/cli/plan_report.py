"""What `impasto plan` prints."""

import textwrap
from dataclasses import dataclass, replace
from math import ceil

from impasto.cli.plan_commands import Commands
from impasto.config.engine import EngineConfig
from impasto.costs.devices import GIB, Device
from impasto.plan.capacity import Capacity, Demand, Deployment
from impasto.plan.census import Workload
from impasto.plan.layout import UNTRIED_MARK, Plan, Settings, describe
from impasto.plan.queueing import MOST_BUSY, ON_TIME
from impasto.plan.ranking import TIME_ERROR
from impasto.plan.search import cluster_settings

_WIDTH = 116
_BASELINE = "  (baseline)"
_UNTRIED = (
    f"{UNTRIED_MARK} Never run on GPUs. Impasto has run on one H100, with random weights: never on two cards, over NCCL"
    " or with a pool, and with quantization only uncompiled."
)
_ASSUMPTIONS = (
    "This assumes equal requests that arrive at random (Poisson) at a steady rate, and wait their turn for the next"
    f" free replica. None is more than {MOST_BUSY:.0%} busy. Bursts and failures need more GPUs. Batching and"
    " --elastic are not counted, and may need fewer."
)


@dataclass(frozen=True)
class Report:
    model: str
    work: Workload
    device: Device
    own: Settings
    commands: Commands

    def of_ranking(self, plans: list[Plan], baseline: Plan, count: int, goal: str) -> str:
        """The best plans for `count` devices, and the baseline beside them."""
        plans = [self._on_cluster(plan, count) for plan in plans]
        baseline = self._on_cluster(baseline, count)
        if baseline.fits and baseline.settings not in [plan.settings for plan in plans]:
            plans.append(baseline)
        rows = [
            f"{plan.memory / GIB:10.1f}  {plan.latency:10.2f}  {60 * plan.throughput:12.2f}"
            f"  {self._words(plan, baseline)}"
            for plan in plans
        ]
        return _page(
            f"{self.model} on {count} x {self._card}: {self.work.describe()}\n"
            f"Goal: {goal}. These are predictions, not measurements.",
            "\n".join(["GiB/device  Latency, s  Requests/min  Layout", *rows]),
            _wrapped([*self._notes(plans), *self._why_no_baseline(baseline)]),
            self._to_measure(self.commands.sweep_for_goal(plans, goal)),
            f"To serve the first:\n{self.commands.serve(plans[0])}",
        )

    def of_capacity(self, capacity: Capacity, demand: Demand, top: int) -> str:
        """The fewest devices for a demand, the runners-up, and the baseline beside them."""
        listed = capacity.deployments[:top]
        if isinstance(capacity.baseline, Deployment):
            baseline = self._to_run(capacity.baseline)
            if baseline.settings not in [self._to_run(each).settings for each in listed]:
                listed.append(capacity.baseline)
            baseline_notes = []
        else:
            baseline = capacity.baseline
            too_slow = (
                f"Plain replicas, the baseline, miss the deadline: a request alone takes {baseline.latency:.2f} s."
            )
            baseline_notes = self._why_no_baseline(baseline) or [too_slow]
        plans = [self._to_run(each) for each in listed]
        rows = [
            f"{each.devices:6}  {plan.memory / GIB:10.1f}  {plan.latency:8.2f}  {each.loaded_latency:13.2f}"
            f"  {each.demand.rate / plan.throughput:4.0%}  {self._words(plan, baseline)}"
            for each, plan in zip(listed, plans, strict=True)
        ]
        return _page(
            f"{self.model} on {self._card}: {self.work.describe()}\n"
            f"Load: {_figure(demand.rate)} requests a second ({_figure(60 * demand.rate)} a minute), {ON_TIME:.0%} of"
            f" them within {demand.deadline:g} s.\nThese are predictions, not measurements.",
            self._answer(capacity),
            "\n".join([f"  GPUs  GiB/device  Alone, s  {ON_TIME:.0%} within, s  Busy  Layout", *rows]),
            _wrapped([*self._notes(plans), *baseline_notes, _ASSUMPTIONS]),
            self._to_measure(self.commands.sweep_for_demand(plans, listed[0].demand)),
            f"To serve the first:\n{self.commands.serve(plans[0])}",
        )

    @property
    def _card(self) -> str:
        return f"{self.device.name} ({self.device.memory / GIB:.0f} GiB)"

    def _answer(self, capacity: Capacity) -> str:
        best = capacity.deployments[0]
        servers = capacity.servers
        answer = f"It needs {servers * best.devices:,} x {self.device.name}."
        if servers > 1:
            answer += f" That is {servers:,} servers which share the load equally; the rest is about one of them."
        if_slower = best.devices_if_slower()
        outcome = "cannot meet the deadline" if if_slower is None else f"needs {servers * if_slower:,}"
        return _wrapped([f"{answer} If requests take {TIME_ERROR:.0%} longer than predicted, that layout {outcome}."])

    def _words(self, plan: Plan, baseline: Plan) -> str:
        return describe(self.own | plan.settings) + (_BASELINE if plan.settings == baseline.settings else "")

    def _notes(self, plans: list[Plan]) -> list[str]:
        best = plans[0]
        notes = []
        if any(UNTRIED_MARK in describe(self.own | plan.settings) for plan in plans):
            notes.append(_UNTRIED)
        if quickest := best.chosen_over:
            notes.append(
                f"Memory decided the first place: it needs {best.memory / GIB:.1f} GiB, against"
                f" {quickest.memory / GIB:.1f} GiB with {describe(quickest.settings, marks=False)}, and its time is"
                f" within {TIME_ERROR:.0%} of that, which is the planner's error."
            )
        if "quantization" in best.settings:
            notes.append("Nothing fits as it is. Quantization changes the picture a little; offload alone does not.")
        return notes

    def _why_no_baseline(self, baseline: Plan) -> list[str]:
        if baseline.fits:
            return []
        return [
            f"Plain replicas, the baseline, do not fit: they would need {baseline.memory / GIB:.1f} GiB on a device,"
            f" of which {baseline.room / GIB:.1f} GiB may be used."
        ]

    def _to_measure(self, sweep: str) -> str:
        if missing := self.commands.unsent_input:
            return f"To measure them (but the planned request has {missing}, which `bench` cannot send):\n{sweep}"
        return f"To measure them:\n{sweep}"

    def _on_cluster(self, plan: Plan, devices: int) -> Plan:
        return replace(plan, settings=plan.settings | cluster_settings(self.device, devices))

    def _to_run(self, deployment: Deployment) -> Plan:
        """A deployment's plan, with a longer queue if the usual one would turn some of its requests away."""
        plan = self._on_cluster(deployment.plan, deployment.devices)
        most_open = ceil(2 * deployment.demand.rate * deployment.loaded_latency)
        if most_open <= EngineConfig().max_queued_requests:
            return plan
        return replace(plan, settings=plan.settings | dict(max_queued_requests=most_open))


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _wrapped(notes: list[str]) -> str:
    return "\n".join(textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in notes)


def _page(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
