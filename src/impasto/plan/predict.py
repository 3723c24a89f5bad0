"""The memory, the latency and the throughput of one layout, by the cost model."""

from functools import cached_property
from typing import NamedTuple

from impasto.catalog.settings import Phase
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.costs.census import Census
from impasto.costs.devices import Device
from impasto.costs.memory import MemoryModel
from impasto.costs.model import CostModel, Efficiency
from impasto.plan.census import Workload

# A rule of thumb, which no published figure pins down.
_UNLAYERED_SHARE = 1 / 5  # of an encoder's weights, which offload leaves on the device


class _Load(NamedTuple):
    rows: int
    tokens: int


class Forecast:
    """What one kind of request takes, on the devices that the settings name."""

    def __init__(
        self, census: Census, work: Workload, device: Device, config: EngineConfig, efficiency: Efficiency | None = None
    ) -> None:
        self.config = config
        self.costs = CostModel(census, device, config, efficiency)
        self.load = _Load(work.branches, work.branches * (work.tokens + work.text_tokens))
        self._census = census
        self._work = work
        self._memory = MemoryModel(census, work.vae, config, device.is_cpu)
        pools = {Stage.ENCODE: config.encoder_devices, Stage.DECODE: config.decoder_devices}
        self._pools = {stage: set(devices) for stage, devices in pools.items() if devices}
        self.replica_stages = frozenset(Stage).difference(self._pools)

    @cached_property
    def latency(self) -> float:
        """The seconds of a request alone. Elastic replicas run it as the team that is quickest."""
        largest = self.config.num_replicas if self.config.elastic else 1
        teams = [2**power for power in range(largest.bit_length())]
        return sum(min(self._seconds(stage, degree) for degree in teams) for stage in Stage)

    @cached_property
    def throughput(self) -> float:
        """Requests a second under full load, which the busiest devices decide.

        Stages that share a device overlap, but they also share its arithmetic, so their seconds add up.
        """
        limits = [self.config.num_replicas / self.replica_seconds]
        if self._pools:
            limits += [len(devices) / self._seconds(stage) for stage, devices in self._pools.items()]
            limits.append(len(self.config.pool_devices) / self.pool_seconds)
        return min(limits)

    @cached_property
    def replica_seconds(self) -> float:
        """How long a request keeps a replica busy."""
        return sum(self._seconds(stage) for stage in Stage if stage in self.replica_stages)

    @cached_property
    def pool_seconds(self) -> float:
        """How long a request keeps the pools' devices busy."""
        return sum(map(self._seconds, self._pools))

    @cached_property
    def memory(self) -> float:
        """The fullest device's peak, in bytes."""
        kinds = {self.replica_stages, *map(self._stages_on, self.config.pool_devices)}
        return max(self.weight_bytes(stages) + self._activation_bytes(stages) for stages in kinds)

    @property
    def offloaded_bytes(self) -> float:
        """The weights in the host's memory. A server's workers on one machine share a single copy of them."""
        if not self.config.offloads:
            return 0
        census = self._census
        return census.text_bytes + census.denoiser_bytes / (census.item_bytes if self.config.quantization else 1)

    def weight_bytes(self, stages: frozenset[Stage] = frozenset(Stage)) -> float:
        """The most weights that are at once on a device that has these stages."""
        census = self._census
        encoder = self.costs.encoder_bytes if Stage.ENCODE in stages else 0
        denoisers = self.costs.resident_denoiser_bytes if Stage.DENOISE in stages else 0
        decoder = census.vae_bytes if Stage.DECODE in stages else 0
        unlayered = encoder * _UNLAYERED_SHARE
        if self.config.enable_layerwise_offload:
            share = self.costs.denoiser_bytes / census.denoiser_bytes if denoisers else 0
            return unlayered + 2 * census.block_bytes * share + decoder
        if self.config.enable_cpu_offload:
            return max(encoder, unlayered + denoisers / census.denoisers) + decoder
        if self.config.parallel_config.use_hsdp and Stage.DENOISE in stages:
            denoisers += 2 * census.block_bytes  # gathered: the one that runs, and the next
        return encoder + denoisers + decoder

    def _activation_bytes(self, stages: frozenset[Stage]) -> float:
        """What a step and a decode hold while they run, which on one device they do together."""
        return sum(self._memory.peak(stage, self.load, self._work.extent) for stage in stages)

    def _stages_on(self, pool_device: int) -> frozenset[Stage]:
        return frozenset(stage for stage, devices in self._pools.items() if pool_device in devices)

    def _seconds(self, stage: Stage, degree: int = 1) -> float:
        """A request's time in one stage, on a team of so many replicas. A pool's worker has no team."""
        costs = self.costs
        loads = [self.load]
        if stage is Stage.ENCODE:
            return costs.encode.seconds(loads)
        if stage is Stage.DECODE:
            return costs.decode.seconds(loads, 1 if stage in self._pools else degree)
        phases = self._work.phases or [Phase(self._work.steps, *self.load)]
        return costs.admit.seconds(loads) + sum(phase.steps * costs.step.seconds([phase], degree) for phase in phases)
