"""A family's stages, driven by hand with no worker."""

import io
import pickle

import torch
from torch import nn

from impasto.accel.compiler import Compiler
from impasto.models.loaded_family import load_family
from impasto.parallel.group import SequenceGroup
from impasto.parallel.mesh import Mesh
from impasto.worker.predictor import predict


def load_stages(model, config, stages, device="cpu", dtype=torch.float32):
    """The family as a worker of one rank holds it, with these stages only."""
    meshes = dict.fromkeys(stages, Mesh())
    return load_family(model, config, torch.device(device), dtype, meshes, Compiler(enabled=False))


class _PlainPickler(pickle.Pickler):
    def persistent_id(self, value):
        assert not isinstance(value, nn.Module), f"a {type(value).__name__} passes between stages"


def pickled(value):
    """The value as another process would get it. It must hold no module."""
    file = io.BytesIO()
    _PlainPickler(file).dump(value)
    return pickle.loads(file.getvalue())


@torch.no_grad()
def prepare(denoiser, job, encoded):
    """The job's state before its first step."""
    preparation = denoiser.preparation(job.settings, encoded, job.noise)
    while True:
        try:
            next(preparation)
        except StopIteration as end:
            return end.value


@torch.no_grad()
def take_step(denoiser, state):
    (predictions,) = predict(denoiser, [state], lambda rows: denoiser(rows, SequenceGroup()), None, Mesh().world)
    denoiser.advance(state, predictions)


@torch.no_grad()
def generate(job, encoder, denoiser, decoder, carry=lambda value: value):
    """The pixels as `Stock.pixels` gives them, and any sound. `carry` takes data from one stage to the next."""
    encoded = carry(encoder.run(job.settings))
    state = prepare(denoiser, job, encoded)
    while denoiser.next_step(state) != (0, 0):
        take_step(denoiser, state)
    denoised = carry(denoiser.denoised(state))
    pixels = decoder.decode(job.settings, denoised)
    levels = ((pixels * 0.5 + 0.5).clamp(0, 1) * 255).round().byte().movedim(0, -1).numpy()
    return levels, decoder.decode_sound(job.settings, denoised)


def generate_together(rank, **request):
    """`generate`, on the stages of one rank."""
    family = rank.family
    return generate(rank.job("only", **request), family.encoder, family.denoiser, family.decoder)
