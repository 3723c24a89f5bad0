"""What `impasto plan` prints."""

import textwrap
from dataclasses import dataclass, replace
from math import ceil

from impasto.cli.plan_commands import Commands, Sweep
from impasto.config.engine import EngineConfig
from impasto.costs.devices import GIB, Device
from impasto.plan.alternatives import Ranking
from impasto.plan.capacity import Capacity, Demand, Deployment
from impasto.plan.census import Workload
from impasto.plan.layout import UNTRIED_MARK, Plan, Settings, describe, figure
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

    def of_ranking(self, ranking: Ranking, count: int, goal: str, top: int) -> str:
        """The best plans for `count` devices, and the baseline beside them."""
        plans = ranking.plans[:top]
        simplest = ranking.offloaded_baseline or ranking.baseline
        if simplest.fits and simplest.settings not in [plan.settings for plan in plans]:
            plans = sorted([*plans, simplest], key=lambda plan: plan.adds_quantization)
        plans = [self._on_cluster(plan, count) for plan in plans]
        baseline = self._on_cluster(ranking.baseline, count)
        rows = [
            f"{figure(plan.memory / GIB):>10}  {figure(plan.latency):>10}  {figure(60 * plan.throughput):>12}"
            f"  {self._words(plan, baseline)}"
            for plan in plans
        ]
        return _page(
            f"{self.model} on {count} x {self._card}: {self.work.describe()}\n"
            f"Goal: {goal}. These are predictions, not measurements.",
            "\n".join(["GiB/device  Latency, s  Requests/min  Layout", *rows]),
            _wrapped(_alternatives(ranking)),
            _wrapped([*self._notes(plans), *self._why_no_baseline(baseline)]),
            self._to_measure(self.commands.sweep_for_goal(plans, goal)),
            f"To serve the first:\n{self.commands.serve(plans[0])}",
        )

    def of_capacity(self, capacity: Capacity, demand: Demand, top: int) -> str:
        """The fewest devices for a demand, the runners-up, and the baseline beside them."""
        listed = capacity.deployments[:top]
        simplest = capacity.offloaded_baseline or capacity.baseline
        baseline = self._to_run(capacity.baseline) if isinstance(capacity.baseline, Deployment) else capacity.baseline
        baseline_notes = self._why_no_baseline(baseline)
        if isinstance(simplest, Deployment):
            if simplest.plan.settings not in [each.plan.settings for each in listed]:
                listed.append(simplest)
        elif simplest.fits:
            which = "Replicas with offload" if simplest.adds_offload else "Plain replicas, the baseline,"
            baseline_notes.append(f"{which} miss the deadline: a request alone takes {figure(simplest.latency)} s.")
        plans = [self._to_run(each) for each in listed]
        rows = [
            f"{each.devices:6}  {figure(plan.memory / GIB):>10}  {figure(plan.latency):>8}"
            f"  {figure(each.loaded_latency):>13}  {each.demand.rate / plan.throughput:4.0%}"
            f"  {self._words(plan, baseline)}"
            for each, plan in zip(listed, plans, strict=True)
        ]
        return _page(
            f"{self.model} on {self._card}: {self.work.describe()}\n"
            f"Load: {_rate(demand.rate)} requests a second ({_rate(60 * demand.rate)} a minute), {ON_TIME:.0%} of"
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
        if (slower := capacity.if_slower) is None:
            outcome = "no layout meets the deadline"
        elif slower.devices == best.devices_if_slower():
            outcome = f"that layout needs {servers * slower.devices:,}, and none needs fewer"
        else:
            outcome = f"the fewest is {servers * slower.devices:,} ({describe(slower.plan.settings, marks=False)})"
        return _wrapped([f"{answer} If requests take {TIME_ERROR:.0%} longer than predicted, {outcome}."])

    def _words(self, plan: Plan, baseline: Plan) -> str:
        return describe(self.own | plan.settings) + (_BASELINE if plan.settings == baseline.settings else "")

    def _notes(self, plans: list[Plan]) -> list[str]:
        best = plans[0]
        notes = []
        if any(UNTRIED_MARK in describe(self.own | plan.settings) for plan in plans):
            notes.append(_UNTRIED)
        if quickest := best.chosen_over:
            notes.append(
                f"Memory decided the first place: it needs {figure(best.memory / GIB)} GiB, against"
                f" {figure(quickest.memory / GIB)} GiB with {describe(quickest.settings, marks=False)}, and its time is"
                f" within {TIME_ERROR:.0%} of that, which is the planner's error."
            )
        if offloading := next((plan for plan in plans if plan.adds_offload), None):
            notes.append(
                f"Offload's cost is a rule of thumb, so it is ranked as if {TIME_ERROR:.0%} slower. It keeps about"
                f" {figure(offloading.offloaded / GIB)} GiB of weights in the host's memory, which replicas share; on"
                " Ray, each replica needs that much."
            )
        if best.adds_quantization:
            notes.append("Nothing fits without quantization, which changes the picture a little.")
        elif any(plan.adds_quantization for plan in plans):
            notes.append("Quantization changes the picture a little, so it stands last. Offload alone does not.")
        return notes

    def _why_no_baseline(self, baseline: Plan) -> list[str]:
        if baseline.fits:
            return []
        return [
            f"Plain replicas, the baseline, do not fit: they would need {figure(baseline.memory / GIB)} GiB on a"
            f" device, of which {figure(baseline.room / GIB)} GiB may be used."
        ]

    def _to_measure(self, sweep: Sweep) -> str:
        remarks = [f"about {_duration(sweep.seconds)}, plus each server's start and warm-up"]
        if missing := self.commands.unsent_input:
            remarks.append(f"but the planned request has {missing}, which `bench` cannot send")
        return f"To measure them ({'; '.join(remarks)}):\n{sweep.command}"

    def _on_cluster(self, plan: Plan, devices: int) -> Plan:
        return replace(plan, settings=plan.settings | cluster_settings(self.device, devices))

    def _to_run(self, deployment: Deployment) -> Plan:
        """A deployment's plan, with a longer queue if the usual one would turn some of its requests away."""
        plan = self._on_cluster(deployment.plan, deployment.devices)
        most_open = ceil(2 * deployment.demand.rate * deployment.loaded_latency)
        if most_open <= EngineConfig().max_queued_requests:
            return plan
        return replace(plan, settings=plan.settings | dict(max_queued_requests=most_open))


def _alternatives(ranking: Ranking) -> list[str]:
    notes = []
    if fewer := ranking.fewer:
        notes.append(
            f"Fewer GPUs serve this goal better: --gpus {fewer.devices} gives {figure(fewer.plan.latency)} s and"
            f" {figure(60 * fewer.plan.throughput)} requests a minute."
        )
    if servers := ranking.separate:
        full = servers[0]
        sizes = f"{servers.count(full)} x {full.devices} GPUs"
        if servers[-1] != full:
            sizes += f" and 1 x {servers[-1].devices}"
        throughput = sum(server.plan.throughput for server in servers)
        notes.append(
            f"Ray has no --elastic. Separate servers, one a machine, keep it: {sizes} give {figure(60 * throughput)}"
            f" requests a minute in all, and {figure(full.plan.latency)} s on a server of {full.devices}."
        )
    return notes


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{ceil(seconds)} s"


def _rate(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _wrapped(notes: list[str]) -> str:
    return "\n".join(textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in notes)


def _page(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
