"""Measures one rank's tensor memory with PyTorch's profiler."""

import gc
from dataclasses import dataclass
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

from impasto.accel.parking import held_bytes
from tests.support.rank import Rank


@dataclass(frozen=True)
class Load:
    """In bytes. All but the peak are taken after a request, so they would show weights that stayed gathered."""

    weights: int
    text_encoder: int
    denoiser: int
    block: int
    peak_while_loading: int


def _bytes(module):
    return held_bytes(module.parameters())


def _levels(profiler, folder):
    """The profiler also counts a mapped file, whole. That is the system's page cache, which all ranks share."""
    mapped = {path.stat().st_size for path in folder.rglob("*.safetensors")}
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if abs(event.nbytes()) not in mapped]
    return list(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure_load(folder, layout):
    gc.collect()  # an earlier model that was freed during the load would be subtracted from this one
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as loading:
        rank = Rank(folder, **layout)
    rank.one("a cat", 0, height=32, width=32, num_inference_steps=2)
    family = rank.family
    parts = (family, family.encoder.text_encoder, family.denoiser.networks, family.denoiser.networks[0].blocks[0])
    return Load(*map(_bytes, parts), max(_levels(loading, folder)))
