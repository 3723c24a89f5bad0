"""The cost model: each kind of work is a sum of terms, and each term a count times its seconds.

The planner adds them up as they are. The engine starts from the same seconds, and corrects each by what it measures.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, log2
from operator import mul
from typing import NamedTuple, Protocol

from impasto.config.engine import EngineConfig
from impasto.config.parallel import DiffusionParallelConfig, choose_layout
from impasto.costs.census import Census
from impasto.costs.devices import Device

# Rules of thumb, which no published figure pins down.
_PROMPT_TOKENS = 512
_DECODE_FLOPS = 40  # for each weight of the VAE and each token
_INPUT_SHARE = 1 / 8  # of a decode's work, to encode the input pictures that a request may have
_MERGE_PASSES = 10  # over a rank's tokens, to merge one hop of a ring in float32
_EIGHT_BIT_GAIN = 1.3  # in the linear layers
_OVERLAP = 0.8  # the share of the arithmetic that is done while the host launches kernels, or weights arrive
_KERNEL_LAUNCH = 10e-6  # seconds of the host
_COMPILED_LAUNCH = 0.3e-3  # seconds of the host for each block
_VAE_KERNELS = 200
_VAE_COLLECTIVES = 30  # between the bands of one pass
_TEAM_COLLECTIVES = 4  # to start a step on every rank, and to gather its predictions


@dataclass(frozen=True)
class Efficiency:
    """What real runs make of a data sheet. Fitted to published timings by `python -m benchmarks.planner --fit`."""

    matmul_share: float = 0.592  # of the data sheet's rate
    compiled_passes: float = 10.43  # of a block's tokens through memory
    eager_passes: float = 186.2
    link_share: float = 0.1557  # of the data sheet's rate
    eager_launch: float = 2.001e-3  # seconds of the host for each block


class Load(Protocol):
    """The size of one job's part in a command."""

    @property
    def rows(self) -> int:
        """Its guidance branches."""

    @property
    def tokens(self) -> int:
        """Over all rows, with the text's."""


class Formula(NamedTuple):
    """The seconds of one kind of command."""

    terms: Callable[[Sequence[Load], int], tuple[float, ...]]  # the counts, for some loads on a team of so many
    rates: Sequence[float]  # seconds, for one of each

    def seconds(self, loads: Sequence[Load], degree: int = 1) -> float:
        return sum(map(mul, self.rates, self.terms(loads, degree)))


class Traffic(NamedTuple):
    """What one rank sends in one step."""

    collectives: int
    sent: float  # bytes


class _Split(NamedTuple):
    """How the ranks share out a step. It is worked out once, since the engine asks several times in every step."""

    ranks: int  # that each have their own part of the tokens
    attention_share: float  # on the rank that has the most heads
    rounds: float  # of a message that reaches every rank
    collectives: int
    sent: float  # bytes for each of a rank's tokens, other than round a ring
    sent_round_ring: float


class CostModel:
    """The formulas of one model, on one kind of device, under one set of settings.

    A `degree` above one is a team of so many elastic replicas.
    """

    def __init__(self, census: Census, device: Device, config: EngineConfig, efficiency: Efficiency | None = None):
        self.census = census
        self._device = device
        self._config = config
        self._layout = config.parallel_config
        self._efficiency = efficiency or Efficiency()
        self._flops = device.flops * self._efficiency.matmul_share
        self._link = device.link * self._efficiency.link_share
        self._token_bytes = census.width * census.item_bytes
        self._exchange_bytes = 4 * census.attentions * self._token_bytes  # a token's queries, keys, values and results
        self._splits: dict[tuple[int, int], _Split] = {}
        self._wait = max(self._launch_seconds, self._seconds_to_bring_weights())  # that no step is quicker than
        self.encode = Formula(self._preparation_terms, self._encode_rates())
        self.admit = Formula(self._preparation_terms, self._admit_rates())
        self.step = Formula(self._step_terms, self._step_rates())
        self.decode = Formula(self._decode_terms, self._decode_rates())

    @property
    def denoiser_bytes(self) -> float:
        """What one rank holds of the denoisers."""
        census = self.census
        layout = self._layout
        if layout.use_hsdp:
            return census.denoiser_bytes / layout.hsdp_shard_size
        split = (census.denoiser_bytes - census.denoiser_unsplit_bytes - census.expert_bytes) * self._tensor_share
        if self._config.quantization:
            split /= census.item_bytes
        expert_ranks = layout.world_size if layout.enable_expert_parallel else layout.tensor_parallel_size
        return census.denoiser_unsplit_bytes + split + census.expert_bytes / expert_ranks

    @property
    def resident_denoiser_bytes(self) -> float:
        """The same, less any modulation weights that wait in the host's memory."""
        census = self.census
        is_seldom_needed = census.shares_modulation and self._config.offload_modulation and not self._device.is_cpu
        if not (is_seldom_needed or self._config.offloads):
            return self.denoiser_bytes
        return self.denoiser_bytes * (1 - census.modulation_bytes / census.denoiser_bytes)

    @property
    def encoder_bytes(self) -> float:
        """What one rank holds of the encoder stage, where it has that stage."""
        layout = self._layout
        if self._config.encoder_devices:
            ranks = 1
        elif layout.text_encoder_tp_size > 1:
            ranks = layout.text_encoder_tp_size
        else:
            ranks = layout.hsdp_shard_size if layout.use_hsdp else layout.tensor_parallel_size
        whole = self.census.text_unsplit_bytes
        return whole + (self.census.text_bytes - whole) / ranks

    def local_bytes(self, load: Load) -> float:
        """The size of one rank's tokens, as they pass from block to block."""
        return load.tokens / token_ranks(self._layout) * self._token_bytes

    def traffic(self, load: Load) -> dict[str, Traffic]:
        """A step's traffic by method. It leaves out the weights, and the predictions, which are gathered once."""
        return self._traffic(self._layout, load.rows, self.local_bytes(load))

    # Encoding and admitting

    def _preparation_terms(self, loads: Sequence[Load], degree: int) -> tuple[float, ...]:
        """Jobs, and tokens."""
        return len(loads), sum(load.tokens for load in loads)

    def _encode_rates(self) -> tuple[float, ...]:
        census = self.census
        prompt = 2 * census.text_bytes / census.item_bytes * _PROMPT_TOKENS / self._flops
        job = prompt + self.encoder_bytes / self._device.bandwidth
        if self._config.offloads:
            job += self.encoder_bytes / self._device.host_link
        return job, _INPUT_SHARE * self._decode_token_seconds

    def _admit_rates(self) -> tuple[float, ...]:
        """A job may take one pass over the weights, as to read a prefix, and its noise is drawn on the host."""
        config = self._config
        job = self._read_seconds
        if config.enable_cpu_offload and not config.enable_layerwise_offload:
            job += self.denoiser_bytes / self._device.host_link
        return job, self._token_bytes / self._device.host_link

    # A step

    def _step_terms(self, loads: Sequence[Load], degree: int) -> tuple[float, ...]:
        """A forward; a rank's rows, tokens and pairs of tokens; and its rounds, tokens sent and collectives."""
        rows = tokens = 0
        pairs = 0.0
        for load in loads:
            rows += load.rows
            tokens += load.tokens
            pairs += load.tokens**2 / load.rows
        split = self._splits.get((degree, rows)) or self._split(degree, rows)
        own_rows = rows / split.ranks
        own_tokens = tokens / split.ranks
        own_pairs = pairs / split.ranks * split.attention_share
        sent = own_tokens * split.sent
        if split.sent_round_ring:
            sent += max(0, own_tokens * split.sent_round_ring - self._sent_during_attention(own_pairs))
        shown = self._unhidden_share(own_tokens, own_pairs)
        work = own_rows * shown, own_tokens * shown, own_pairs * shown
        return 1, *work, split.rounds, sent / self._exchange_bytes, split.collectives

    def _step_rates(self) -> tuple[float, ...]:
        census = self.census
        forward = self._wait + self._read_seconds
        row = census.attentions * _KERNEL_LAUNCH + _PROMPT_TOKENS * self._linear_seconds(census.context_weights)
        delay = self._device.link_delay
        exchange = self._exchange_bytes / self._link
        return forward, row, self._token_seconds, self._pair_seconds, _TEAM_COLLECTIVES * delay, exchange, delay

    def _split(self, degree: int, rows: int) -> _Split:
        layout = self._layout if degree == 1 else DiffusionParallelConfig(**choose_layout(degree))
        ulysses = _ulysses_ranks(layout, rows)
        heads = ceil(ceil(self.census.heads / layout.tensor_parallel_size) / ulysses)  # on the rank that has the most
        traffic = self._traffic(layout, rows, self._token_bytes)
        split = self._splits[degree, rows] = _Split(
            ranks=token_ranks(layout),
            attention_share=heads * ulysses / self.census.heads,
            rounds=log2(layout.world_size),
            collectives=sum(each.collectives for each in traffic.values()),
            sent=sum(each.sent for method, each in traffic.items() if method != "ring"),
            sent_round_ring=traffic["ring"].sent if "ring" in traffic else 0,
        )
        return split

    def _traffic(self, layout: DiffusionParallelConfig, rows: int, local_bytes: float) -> dict[str, Traffic]:
        census = self.census
        tensor = layout.tensor_parallel_size
        heads_bytes = local_bytes / tensor
        traffic = {}
        if (ulysses := _ulysses_ranks(layout, rows)) > 1:  # query, key and value go out, and the result comes back
            traffic["ulysses"] = Traffic(2 * census.attentions, 4 * census.attentions * heads_bytes * _away(ulysses))
        if hops := census.attentions * (layout.ring_degree - 1):
            traffic["ring"] = Traffic(hops, 2 * hops * heads_bytes)
        if tensor > 1:
            traffic["tensor"] = Traffic(census.tensor_collectives, 2 * census.sums * local_bytes * _away(tensor))
        if layout.enable_expert_parallel:
            routed = census.expert_choices * heads_bytes * _away(layout.world_size)
            traffic["experts"] = Traffic(3 * census.blocks, 2 * census.blocks * routed)
        return traffic

    def _sent_during_attention(self, pairs: float) -> float:
        """The bytes that a ring passes on for nothing, during all of its hops but the last."""
        return pairs * self._pair_seconds * _away(self._layout.ring_degree) * self._link

    def _seconds_to_bring_weights(self) -> float:
        """What HSDP or layerwise offload takes to bring a step's weights to the device."""
        census = self.census
        if self._layout.use_hsdp:
            gathered = census.denoiser_bytes / census.denoisers * _away(self._layout.hsdp_shard_size)
            return gathered / self._link + (census.blocks + 1) * self._device.link_delay
        if self._config.enable_layerwise_offload:
            return self.resident_denoiser_bytes / census.denoisers / self._device.host_link
        return 0

    def _unhidden_share(self, tokens: float, pairs: float) -> float:
        """The share of a step's arithmetic that its wait does not hide. A CPU is its own host, and hides none."""
        if self._device.is_cpu:
            return 1
        arithmetic = tokens * self._token_seconds + pairs * self._pair_seconds
        return 1 - _OVERLAP * self._wait / max(arithmetic, self._wait)

    @cached_property
    def _token_seconds(self) -> float:
        """One token's way through the linear layers and through memory."""
        census = self.census
        tensor = self._layout.tensor_parallel_size
        passes = self._efficiency.eager_passes if self._config.enforce_eager else self._efficiency.compiled_passes
        passes *= (1 + 1 / tensor) / 2  # half of them are over tensors that every tensor rank has whole
        passes += _MERGE_PASSES * (self._layout.ring_degree - 1) / tensor
        moving = passes * census.blocks * self._token_bytes / self._device.bandwidth
        return self._linear_seconds(census.active_weights) + moving

    @cached_property
    def _pair_seconds(self) -> float:
        """One token's attention to one other, in all heads."""
        return 4 * self.census.attentions * self.census.width / self._flops

    @property
    def _launch_seconds(self) -> float:
        """The host's time to launch a forward's kernels."""
        each = self._efficiency.eager_launch if self._config.enforce_eager else _COMPILED_LAUNCH
        return self.census.blocks * each

    @property
    def _read_seconds(self) -> float:
        """One pass over the weights of one denoiser."""
        held = self.census.denoiser_bytes if self._layout.use_hsdp else self.denoiser_bytes
        return held / self.census.denoisers / self._device.bandwidth

    def _linear_seconds(self, weights: int) -> float:
        gain = _EIGHT_BIT_GAIN if self._config.quantization else 1
        return 2 * weights * self._tensor_share / (self._flops * gain)

    @property
    def _tensor_share(self) -> float:
        """The largest tensor rank's share of a layer. Heads that do not divide leave one rank with more."""
        return ceil(self.census.heads / self._layout.tensor_parallel_size) / self.census.heads

    # Decoding

    def _decode_terms(self, loads: Sequence[Load], degree: int) -> tuple[float, ...]:
        """A pass, a rank's tokens, and rounds of messages. The ranks of a replica decode several jobs side by side."""
        ranks = degree * self._layout.vae_patch_parallel_size
        return 1, max(load.tokens / load.rows for load in loads) / ranks, log2(ranks)

    def _decode_rates(self) -> tuple[float, ...]:
        one_pass = _VAE_KERNELS * _KERNEL_LAUNCH + self.census.vae_bytes / self._device.bandwidth
        return one_pass, self._decode_token_seconds, _VAE_COLLECTIVES * self._device.link_delay

    @property
    def _decode_token_seconds(self) -> float:
        return _DECODE_FLOPS * self.census.vae_weights / self._flops


def token_ranks(layout: DiffusionParallelConfig) -> int:
    """The ranks that each have their own part of a step's tokens."""
    return layout.world_size // layout.tensor_parallel_size


def _ulysses_ranks(layout: DiffusionParallelConfig, rows: int) -> int:
    """The Ulysses degree in a step. Where the rows do not divide among the CFG ranks, those act as more Ulysses."""
    row_ranks = token_ranks(layout) // (layout.ulysses_degree * layout.ring_degree)
    return layout.ulysses_degree * (row_ranks if rows % row_ranks else 1)


def _away(ranks: int) -> float:
    """The share of a rank's data that belongs to the others."""
    return (ranks - 1) / ranks
