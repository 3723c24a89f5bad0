"""The commands that `impasto plan` prints: one that serves a layout, and one that measures several."""

import json
import shlex
from math import ceil
from typing import Any, NamedTuple

from impasto.catalog.model import Model
from impasto.cli.bench import REQUEST_TIMEOUT
from impasto.cli.layout_words import write_layout
from impasto.config.engine import EngineConfig
from impasto.engine.intake import Intake
from impasto.plan.capacity import Demand
from impasto.plan.census import Workload
from impasto.plan.layout import Plan, Settings, flags_of

_FEWEST_REQUESTS = 8
_ROUNDS = 4  # requests for each replica, in a burst
_STREAM = 200  # requests at a given rate, of which 5% are still ten
_SHORTEST_STREAM = 20  # of which 5% are one
_STREAM_SECONDS = 3600  # for each layout, beyond which a stream is cut short
_SLOWER = 3  # times the prediction, before a sweep gives up on a request


class Sweep(NamedTuple):
    command: str
    seconds: float  # that its requests take, over all layouts


class Commands:
    """`name` is the model as the user gave it, `own` their settings, and `asked` their request's."""

    def __init__(
        self, name: str, own: Settings, model: Model, config: EngineConfig, work: Workload, asked: dict[str, Any]
    ) -> None:
        self._name = name
        self._own = own
        self._most_open = config.max_queued_requests
        defaults = Intake(model, config).defaults
        pictures = defaults.sample_picture_count(model.checkpoint)
        self._request: Settings = dict(width=work.width, height=work.height)
        self._request["num_inference_steps"] = asked["num_inference_steps"] or defaults.num_inference_steps
        if model.makes_video:
            self._request |= dict(num_frames=work.frames, task="i2v" if pictures else "t2v")
        elif pictures:
            self._request |= dict(task="i2i", num_input_images=pictures)
        given = {key: _as_json(key, value) for key, value in asked.items() if value is not None}
        self._defaults = dict(default_sampling_params=json.dumps(given)) if given else {}
        inputs = {
            "a mask": defaults.needs_mask,
            "a voice": defaults.voice_counts[0],
            "a control picture": model.has_controlnet,
        }
        self.unsent_input = next((kind for kind, is_needed in inputs.items() if is_needed), None)  # which bench lacks

    def serve(self, plan: Plan) -> str:
        """The planned request is the server's default, since the plan holds for no other."""
        return shlex.join(["impasto", "serve", self._name, *flags_of(self._own | plan.settings | self._defaults)])

    def sweep_for_goal(self, plans: list[Plan], goal: str) -> Sweep:
        """Requests go one at a time for latency, and otherwise all at once."""
        if goal == "latency":
            command = self._sweep(plans, dict(num_prompts=_FEWEST_REQUESTS, max_concurrency=1), burst=1)
            return Sweep(command, sum(_FEWEST_REQUESTS * plan.latency for plan in plans))
        replicas = max(plan.settings.get("num_replicas", 1) for plan in plans)
        count = min(max(_FEWEST_REQUESTS, _ROUNDS * replicas), self._most_open)
        command = self._sweep(plans, dict(num_prompts=count), burst=count)
        return Sweep(command, sum(_burst_seconds(plan, count) for plan in plans))

    def sweep_for_demand(self, plans: list[Plan], demand: Demand) -> Sweep:
        bearable = min(_STREAM, round(demand.rate * _STREAM_SECONDS))
        count = max(_SHORTEST_STREAM, bearable, ceil(_ROUNDS * max(demand.rate * plan.latency for plan in plans)))
        load = dict(num_prompts=count, request_rate=f"{demand.rate:g}", deadline=f"{demand.deadline:g}")
        command = self._sweep(plans, load, burst=ceil(demand.rate * demand.deadline))
        return Sweep(command, sum(count / demand.rate + plan.latency for plan in plans))

    def _sweep(self, plans: list[Plan], load: Settings, burst: int) -> str:
        """`burst` is the most requests that wait at one time. Each layout has a line of its own."""
        longest = _SLOWER * max(_burst_seconds(plan, burst) for plan in plans)
        # Despite its name, this timeout bounds the requests for pictures too.
        patience = dict(video_job_timeout=ceil(longest)) if longest > REQUEST_TIMEOUT else {}
        lines = [
            ["impasto", "bench", "sweep", self._name, *flags_of(self._own | self._defaults)],
            flags_of(self._request | load | patience),
            *(["--layout", write_layout(plan.settings)] for plan in plans),
        ]
        return " \\\n    ".join(map(shlex.join, lines))


def _burst_seconds(plan: Plan, requests: int) -> float:
    return plan.latency + (requests - 1) / plan.throughput


def _as_json(name: str, value: Any) -> Any:
    """A flag's value, as a number where it is one. Any other stays the text that the model has accepted."""
    if name == "negative_prompt":
        return value
    try:
        return json.loads(str(value))
    except ValueError:
        return value
