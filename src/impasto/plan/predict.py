"""The memory and the time of one request under one layout, by arithmetic."""

from dataclasses import dataclass
from math import ceil

from impasto.config.engine import EngineConfig
from impasto.plan.census import Census, Workload
from impasto.plan.hardware import Device

# Rules of thumb, which no published figure pins down.
_DECODE_FLOPS = 40  # for each weight of the VAE and each token
_DECODE_VALUES = 1200  # held at once, for each pixel of the frames in flight
_FRAMES_IN_FLIGHT = 4
_STEP_TENSORS = 24  # of (tokens, width), held at once
_MERGE_PASSES = 10  # over a rank's tokens, to merge one hop of a ring in float32
_COMPILED_LAUNCH = 0.3e-3  # seconds of the host for each block
_EIGHT_BIT_GAIN = 1.3  # in the linear layers


@dataclass(frozen=True)
class Rates:
    """Fitted to published timings by `python -m benchmarks.planner --fit`."""

    matmul_share: float = 0.549  # of the data sheet's rate
    compiled_passes: float = 2.93  # of a block's tokens through memory
    eager_passes: float = 185.5
    link_share: float = 0.1496  # of the data sheet's rate
    eager_launch: float = 2.643e-3  # seconds of the host for each block


@dataclass(frozen=True)
class Traffic:
    """Of one rank, in one step."""

    collectives: int = 0
    sent: float = 0  # bytes


@dataclass(frozen=True)
class Forecast:
    model: Census
    work: Workload
    device: Device
    config: EngineConfig
    rates: Rates = Rates()

    @property
    def memory(self) -> float:
        """The fullest device's peak, in bytes."""
        model, work, layout = self.model, self.work, self.config.parallel_config
        step = _STEP_TENSORS * self._local_bytes * (1 + model.expert_choices / 4)
        pixels = work.width * work.height
        decode = _DECODE_VALUES * model.item_bytes * pixels * min(work.frames, _FRAMES_IN_FLIGHT)
        return self.weight_bytes + max(step, decode / layout.vae_patch_parallel_size + 12 * pixels * work.frames)

    @property
    def weight_bytes(self) -> float:
        model, denoisers, text = self.model, self._denoiser_bytes, self._text_bytes
        if self.config.enable_layerwise_offload:  # two blocks, and what lies outside the text encoder's layers
            return model.vae_bytes + 2 * model.block_bytes * denoisers / model.denoiser_bytes + text / 5
        if self.config.enable_cpu_offload:
            return model.vae_bytes + max(text, denoisers / model.denoisers + text / 5)
        gathered = 2 * model.block_bytes * self.config.parallel_config.use_hsdp
        return model.vae_bytes + denoisers + text + gathered

    @property
    def seconds(self) -> float:
        """For a request alone on its replica."""
        model, work, device = self.model, self.work, self.device
        encode = 2 * model.text_bytes / model.item_bytes * work.text_tokens * min(work.branches, 2)
        decode = _DECODE_FLOPS * model.vae_weights * work.tokens / self.config.parallel_config.vae_patch_parallel_size
        fetched = self._text_bytes * self.config.offloads
        fetched += self._denoiser_bytes * (self.config.enable_cpu_offload and not self.config.enable_layerwise_offload)
        return work.steps * self._step_seconds + (encode + decode) / self._flops + fetched / device.host_link

    @property
    def traffic(self) -> dict[str, Traffic]:
        """By method. It leaves out the predictions, which are gathered once in a step."""
        model, layout, local = self.model, self.config.parallel_config, self._local_bytes
        ulysses, ring, tensor = self._ulysses, layout.ring_degree, layout.tensor_parallel_size
        traffic = {}
        if ulysses > 1:  # query, key and value go out, and the result comes back
            traffic["ulysses"] = Traffic(2 * model.attentions, 4 * model.attentions * local / tensor * _away(ulysses))
        if ring > 1:
            hops = model.attentions * (ring - 1)
            traffic["ring"] = Traffic(hops, 2 * hops * local / tensor)
        if tensor > 1:
            traffic["tensor"] = Traffic(model.tensor_collectives, 2 * model.sums * local * _away(tensor))
        if layout.enable_expert_parallel:
            routed = model.expert_choices * local / tensor * _away(layout.world_size)
            traffic["experts"] = Traffic(3 * model.blocks, 2 * model.blocks * routed)
        if layout.use_hsdp:
            weights = model.denoiser_bytes / model.denoisers
            traffic["hsdp"] = Traffic(model.blocks + 1, weights * _away(layout.hsdp_shard_size))
        return traffic

    @property
    def _step_seconds(self) -> float:
        model, work, device, config, rates = self.model, self.work, self.device, self.config, self.rates
        layout = config.parallel_config
        tensor, tokens = layout.tensor_parallel_size, self._local_tokens
        share = ceil(model.heads / tensor) / model.heads  # heads that do not divide leave one rank with more
        linear = 2 * (model.active_weights * tokens + model.context_weights * work.text_tokens * self._rows) * share
        linear /= self._flops * (_EIGHT_BIT_GAIN if config.quantization else 1)
        heads = ceil(ceil(model.heads / tensor) / self._ulysses) * self._ulysses / model.heads
        keys = work.tokens + work.text_tokens
        attention = 4 * model.attentions * tokens * keys * model.width * heads / self._flops
        passes = rates.eager_passes if config.enforce_eager else rates.compiled_passes
        passes = passes * (1 + 1 / tensor) / 2 + _MERGE_PASSES * (layout.ring_degree - 1) / tensor
        weights = self._denoiser_bytes / model.denoisers
        read = weights * (layout.hsdp_shard_size if layout.use_hsdp else 1)
        busy = linear + attention + (passes * model.blocks * self._local_bytes + read) / device.bandwidth
        hidden_behind = {"ring": attention * _away(layout.ring_degree), "hsdp": busy}
        for method, traffic in self.traffic.items():
            transfer = traffic.sent / (device.link * rates.link_share)
            busy += traffic.collectives * device.link_delay + max(0, transfer - hidden_behind.get(method, 0))
        launching = model.blocks * (rates.eager_launch if config.enforce_eager else _COMPILED_LAUNCH)
        return max(busy, launching, weights / device.host_link * config.enable_layerwise_offload)

    @property
    def _flops(self) -> float:
        return self.device.flops * self.rates.matmul_share

    @property
    def _row_ranks(self) -> int:
        """Where the branches do not divide among the CFG ranks, those act as more Ulysses."""
        ranks = self.config.parallel_config.cfg_parallel_size
        return 1 if self.work.branches % ranks else ranks

    @property
    def _rows(self) -> int:
        return self.work.branches // self._row_ranks

    @property
    def _ulysses(self) -> int:
        layout = self.config.parallel_config
        return layout.ulysses_degree * layout.cfg_parallel_size // self._row_ranks

    @property
    def _local_tokens(self) -> float:
        length = self.work.tokens + (0 if self.model.context_weights else self.work.text_tokens)
        return self._rows * length / (self._ulysses * self.config.parallel_config.ring_degree)

    @property
    def _local_bytes(self) -> float:
        return self._local_tokens * self.model.width * self.model.item_bytes

    @property
    def _denoiser_bytes(self) -> float:
        model, layout = self.model, self.config.parallel_config
        if layout.use_hsdp:
            return model.denoiser_bytes / layout.hsdp_shard_size
        tensor = layout.tensor_parallel_size
        split: float = model.denoiser_bytes - model.denoiser_unsplit_bytes - model.expert_bytes
        split = split * ceil(model.heads / tensor) / model.heads / (model.item_bytes if self.config.quantization else 1)
        experts = model.expert_bytes / (layout.world_size if layout.enable_expert_parallel else tensor)
        return model.denoiser_unsplit_bytes + split + experts

    @property
    def _text_bytes(self) -> float:
        model, layout = self.model, self.config.parallel_config
        ranks = layout.hsdp_shard_size if layout.use_hsdp else layout.tensor_parallel_size
        ranks = layout.text_encoder_tp_size if layout.text_encoder_tp_size > 1 else ranks
        return model.text_unsplit_bytes + (model.text_bytes - model.text_unsplit_bytes) / ranks


def _away(ranks: int) -> float:
    """The share of a rank's data that belongs to the others."""
    return (ranks - 1) / ranks
