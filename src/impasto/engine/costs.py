"""How long commands take: the cost model's estimate, calibrated at warm-up and corrected while serving."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.costs.census import Census
from impasto.costs.devices import CPU_CORE, card_named, modest_device
from impasto.costs.model import CostModel, Formula, Load
from impasto.engine.cost_limits import CostLimits
from impasto.engine.fit import Fit
from impasto.errors import RequestError
from impasto.messages import Admit, Course, Decode, Encode, Job, Preview, Ready, Step

_RUNS_TO_SETTLE = 3  # a shape's first runs may compile or tune kernels
_FORGETTING = 0.9  # the share of a shape's slowest time that outlasts one more run
_ITEM_BYTES = (2, 4)  # of the dtypes that a worker may choose
_BEFORE_ANY_START = Ready("cpu", "float32", compiled=False, token_budget=0, weight_bytes=0)

_Shape = tuple[type, int, int]


@dataclass(frozen=True)
class _Prior:
    """What is known of the work before a worker has started."""

    censuses: Mapping[int, Census]  # by the bytes of a weight, since the workers choose the dtype
    config: EngineConfig
    is_a_guess: bool  # from the number of parameters alone

    def formulas(self, ready: Ready) -> dict[type, Formula]:
        """The cost model's formula for each kind of command, on workers like these."""
        census = self.censuses[ready.item_bytes]
        config = self.config.model_copy(update=dict(enforce_eager=not ready.compiled))
        device = CPU_CORE if ready.device == "cpu" else card_named(ready.device_name)
        if device is None or self.is_a_guess:
            device = modest_device(ready.device)
        model = CostModel(census, device, config)
        return {Encode: model.encode, Admit: model.admit, Step: model.step, Decode: model.decode}


class _Estimate:
    """The seconds of one kind of command: a formula, with its rates fitted to the warm-up and to later timings."""

    def __init__(self, formula: Formula, timings: Sequence[tuple[Load, float]] = ()) -> None:
        self.terms = formula.terms
        self.fit = Fit(formula.rates)
        self.fit.calibrate([(self.terms([load], 1), seconds) for load, seconds in timings])
        self.nominal = Formula(self.terms, tuple(self.fit.rates))  # as the warm-up left it


class Costs:
    """The seconds that commands take. All replicas are alike, so they share one.

    `kind` is a command's class, `loads` has the size of each of its jobs, and `degree` is the size of its team.
    """

    def __init__(self, parameters: int) -> None:
        """Starts from a usual transformer of this size, which is all that is known of a stock pipeline."""
        censuses = {size: Census.guess(parameters, size) for size in _ITEM_BYTES}
        self._prior = _Prior(censuses, EngineConfig(), is_a_guess=True)
        self._estimates = self._unmeasured(_BEFORE_ANY_START)
        self._has_seen_device = False
        self._calibrated: set[type] = set()
        self._runs: Counter[_Shape] = Counter()
        self._slowest: dict[_Shape, float] = {}
        self._limits: CostLimits | None = None

    @classmethod
    def of_rates(cls, rates: Mapping[type, Sequence[float]]) -> Self:
        """The costs of a simulated machine, from the seconds of each term. What has no rate takes no time."""
        costs = cls(parameters=0)
        for kind, formula in costs._prior.formulas(_BEFORE_ANY_START).items():
            given = list(rates.get(kind, ()))
            omitted = [0.0] * (len(formula.rates) - len(given))
            costs._estimates[kind] = _Estimate(Formula(formula.terms, given + omitted))
        return costs

    def use_configs(self, model: Model, config: EngineConfig) -> None:
        """Starts from a family's own sizes and layout instead. It reads files, so it comes before any worker starts."""
        if model.has_family:
            censuses = {size: Census.estimate(model, size) for size in _ITEM_BYTES}
            self._prior = _Prior(censuses, config, is_a_guess=False)
            self._estimates = self._unmeasured(_BEFORE_ANY_START)
        self._limits = CostLimits(model, config, self._prior.censuses, lambda load: self.expected(Step, [load]))

    def calibrate(self, ready: Ready) -> None:
        """Fits each kind to a warm-up, once: to that of the first group that has timed it."""
        if not self._has_seen_device:
            self._estimates = self._unmeasured(ready)
            self._has_seen_device = True
        for kind, formula in self._prior.formulas(ready).items():
            timings = [(load, seconds) for timed_kind, load, seconds in ready.timings if timed_kind is kind]
            if timings and kind not in self._calibrated:
                self._estimates[kind] = _Estimate(formula, timings)
                self._calibrated.add(kind)
        if self._limits:
            self._limits.add(ready)

    @property
    def awaits_reports(self) -> bool:
        """Whether a group's start may still turn up a reason for a `refusal`."""
        return self._limits is not None and not self._limits.is_complete

    def refusal(self, jobs: Sequence[Job]) -> RequestError | None:
        """The error for a request that would not fit the workers, or whose step would take too long."""
        try:
            if self._limits:
                self._limits.check(jobs)
        except RequestError as error:
            return error
        return None

    def expected(self, kind: type, loads: Sequence[Load], degree: int = 1) -> float:
        """The seconds of one command. One that does no work on a job, such as a Drop, counts as none."""
        estimate = self._estimates.get(Decode if kind is Preview else kind)
        if estimate is None or not loads:
            return 0.0
        return estimate.fit.predict(estimate.terms(loads, degree))

    @property
    def forward_seconds(self) -> float:
        """What a step costs however little is in it, which is what a batch saves."""
        return self._estimates[Step].fit.rates[0]

    def left(self, load: Load, steps: int) -> float:
        """The seconds of a job alone, with so many steps and its decoding to go."""
        if isinstance(load, Course) and load.phases:
            stepping = sum(phase.steps * self.expected(Step, [phase]) for phase in load.last(steps))
            return stepping + self.expected(Decode, [load.at_full_size])
        return steps * self.expected(Step, [load]) + self.expected(Decode, [load])

    def nominal(self, load: Load, steps: int) -> float:
        """The seconds of a whole job by the warm-up's rates. Those never change, so equal requests keep their order."""
        if isinstance(load, Course) and load.phases:
            step = self._estimates[Step].nominal
            stepping = sum(phase.steps * step.seconds([phase]) for phase in load.last(steps))
            return stepping + self.nominal(load.phases[-1], 0)
        seconds = {kind: estimate.nominal.seconds([load]) for kind, estimate in self._estimates.items()}
        seconds[Step] *= steps
        return sum(seconds.values())

    def record(self, kind: type, loads: Sequence[Load], degree: int, seconds: float) -> None:
        """Corrects the rates by one measurement."""
        if loads and (estimate := self._estimates.get(kind)):
            estimate.fit.record(estimate.terms(loads, degree), seconds)

    def is_familiar(self, kind: type, loads: Sequence[Load]) -> bool:
        """Whether this shape has run often enough to be past compiling."""
        return self._runs[_shape(kind, loads)] >= _RUNS_TO_SETTLE

    def at_worst(self, kind: type, loads: Sequence[Load]) -> float:
        """The seconds that the watchdog counts on. An Encode's past says nothing: its prompts may have been cached."""
        shape = _shape(kind, loads)
        if kind is not Encode and self._runs[shape] >= _RUNS_TO_SETTLE:
            return self._slowest[shape]
        return self.expected(kind, loads)

    def count_run(self, kind: type, loads: Sequence[Load], seconds: float) -> None:
        """Notes a run for the watchdog. A slow time counts at once, and is forgotten gradually."""
        shape = _shape(kind, loads)
        self._runs[shape] += 1
        self._slowest[shape] = max(seconds, _FORGETTING * self._slowest.get(shape, 0.0))

    def _unmeasured(self, ready: Ready) -> dict[type, _Estimate]:
        """The estimates that the cost model gives by itself."""
        return {kind: _Estimate(formula) for kind, formula in self._prior.formulas(ready).items()}


def _shape(kind: type, loads: Sequence[Load]) -> _Shape:
    """The key of a command's past times. Sizes within a factor of two count as one."""
    tokens = [load.tokens for load in loads]
    return kind, sum(tokens).bit_length(), max(tokens, default=0).bit_length()
