"""Refuses a request that the workers have no memory for, or whose single step would take too long."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf

from impasto.catalog.model import Model
from impasto.catalog.settings import Settings
from impasto.catalog.settings_kinds import ClipSettings
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.costs.census import Census
from impasto.costs.devices import CPU_CORE, GIB, card_named, modest_device
from impasto.costs.memory import MemoryModel
from impasto.costs.model import CostModel, Load
from impasto.costs.stock import StockWork
from impasto.costs.vae import VaeMemory
from impasto.errors import RequestError
from impasto.messages import Job, Ready

_WORK = {Stage.ENCODE: "encoding its input", Stage.DENOISE: "one step", Stage.DECODE: "decoding"}
_OVERRIDE = "--max-request-memory overrides this check"


class CostLimits:
    """Holds requests to the room that the workers report at the engine's start. Any thread may call `check`.

    A later start reports nothing new: it would count the memory of the requests that are running then as taken.
    """

    def __init__(
        self, model: Model, config: EngineConfig, censuses: Mapping[int, Census], step_seconds: Callable[[Load], float]
    ) -> None:
        """`censuses`, by the bytes of a weight, and `step_seconds` serve only for a model that has a family."""
        self._config = config
        self._vae = VaeMemory.of(model)
        self._stock = None if model.has_family else StockWork(model)
        self._censuses = {size: self._stock.census(size) for size in censuses} if self._stock else censuses
        self._step_seconds = step_seconds
        self._reports: tuple[Ready, ...] = ()

    @property
    def is_complete(self) -> bool:
        """Whether every group that starts with the engine has reported."""
        return len(self._reports) >= self._config.num_replicas + len(self._config.pool_devices)

    def add(self, ready: Ready) -> None:
        if not self.is_complete:
            self._reports = (*self._reports, ready)

    def check(self, jobs: Sequence[Job]) -> None:
        """Raises RequestError for the jobs of a request that costs too much, by the reports that have come so far."""
        job = jobs[0]  # they differ only in their noise
        load = self._stock.load(job.settings.extent) if self._stock else job
        if self._config.max_request_memory != 0:
            for ready in self._reports:
                self._check_memory(job, len(jobs), load, ready)
        if replica := next((ready for ready in self._reports if Stage.DENOISE in ready.stages), None):
            self._check_step(job, load, replica)

    def _check_memory(self, job: Job, outputs: int, load: Load, ready: Ready) -> None:
        """Raises unless each stage that the group holds fits by itself, since a job's stages follow one another."""
        extent = job.settings.extent
        memory = MemoryModel(self._censuses[ready.item_bytes], self._vae, self._config, on_cpu=ready.device == "cpu")
        room, host_room = self._rooms(ready)
        decodes = Stage.DECODE in ready.stages and (job.decode or job.previews > 0)
        for stage in Stage:
            if stage not in ready.stages or (stage is Stage.DECODE and not decodes):
                continue
            peak = memory.peak(stage, load, extent)
            if stage is Stage.DENOISE and ready.step_bytes_per_token:  # compiled blocks hold less than the formula's
                peak = min(peak, ready.step_bytes_per_token * load.tokens + memory.prefix(extent))
            if stage is Stage.DENOISE and peak > room and memory.prefix(extent) > peak / 2:
                raise RequestError(
                    f"the prompt and its input images need about {_gib(peak)}, and a worker has {_gib(room)} for them."
                    f" Give fewer or smaller images, or serve with --tensor-parallel-size; {_OVERRIDE}",
                    param="image" if job.settings.inputs.references else "prompt",
                )
            if peak > room:
                tiled = replace(memory, config=self._config.model_copy(update=dict(vae_use_tiling=True)))
                remedy = "--vae-use-tiling" if tiled.peak(stage, load, extent) <= room else self._remedy(ready)
                raise RequestError(
                    f"at {_describe(job.settings)}, {_WORK[stage]} needs about {_gib(peak)}, and a worker has"
                    f" {_gib(room)} for it. Ask for less, or serve with {remedy}; {_OVERRIDE}",
                    param=_largest_setting(job.settings),
                )
        if decodes and (held := memory.on_host(extent, outputs)) > host_room:
            is_one_too_large = memory.on_host(extent, 1) > host_room
            raise RequestError(
                f"{outputs} x {_describe(job.settings)} needs about {_gib(held)} of the host's memory once it is"
                f" decoded, and there are {_gib(host_room)} for it. Ask for less; {_OVERRIDE}",
                param=_largest_setting(job.settings) if is_one_too_large else "n",
            )

    def _rooms(self, ready: Ready) -> tuple[float, float]:
        """The bytes for a stage on the group's tightest rank, and for the group's finished frames."""
        if (given := self._config.max_request_memory) is not None:
            return given, given
        if not ready.rooms:
            return inf, inf
        share = min(self._host_share(room.host) for room in ready.rooms)
        own = min(room.own_bytes for room in ready.rooms)
        room = min(own, share) if ready.device == "cpu" else own
        return room, share * len(ready.rooms)  # only one of its ranks holds the frames

    def _host_share(self, host: str) -> float:
        """One worker's share of a host's free memory. The worker that was warm last has seen the least."""
        seen = [room.host_bytes for ready in self._reports for room in ready.rooms if room.host == host]
        is_local = self._config.distributed_executor_backend == "mp"
        workers = self._config.device_count if is_local else len(seen)  # the first counts those yet to start
        return min(seen) / workers

    def _remedy(self, ready: Ready) -> str:
        if ready.device == "cpu":
            return "more memory" if self._config.most_replicas == 1 else "a lower --num-replicas"
        if self._stock:
            return "a larger device"
        spread = "more devices for each replica (--ulysses-degree)"
        return spread if self._config.enable_layerwise_offload else f"{spread} or --enable-layerwise-offload"

    def _check_step(self, job: Job, load: Load, ready: Ready) -> None:
        """Raises if a step is too long on one replica. An elastic one cannot count on helpers."""
        seconds = self._stock_step_seconds(load, ready) if self._stock else self._step_seconds(load)
        if 0 < (most := self._config.max_step_seconds) < seconds:
            raise RequestError(
                f"at {_describe(job.settings)}, one step would take about {seconds:,.{0 if seconds >= 10 else 3}f} s,"
                f" over the limit of {most:g} s (--max-step-seconds)",
                param=_largest_setting(job.settings),
            )

    def _stock_step_seconds(self, load: Load, ready: Ready) -> float:
        """From the device's data sheet, since a stock pipeline has no warm-up."""
        device = card_named(ready.device_name) or modest_device(ready.device)
        if ready.device == "cpu":
            device = replace(CPU_CORE, flops=CPU_CORE.flops * ready.threads)
        return CostModel(self._censuses[ready.item_bytes], device, self._config).step.seconds([load])


def _largest_setting(settings: Settings) -> str:
    """The size or the length: whichever lies further above its default."""
    if not isinstance(settings, ClipSettings):
        return "size"
    usual = {name: field.default for name, field in type(settings).model_fields.items()}
    extent = settings.extent
    if extent.pixels / (usual["width"] * usual["height"]) >= extent.frames / usual["num_frames"]:
        return "size"
    return "seconds" if settings.seconds and "num_frames" not in settings.model_fields_set else "num_frames"


def _describe(settings: Settings) -> str:
    frames = f" with {settings.frames_made:,} frames" if isinstance(settings, ClipSettings) else ""
    return ("the pipeline's own size" if settings.size == "auto" else settings.size) + frames


def _gib(size: float) -> str:
    return f"{size / GIB:,.{1 if size >= GIB else 3}f} GiB"
