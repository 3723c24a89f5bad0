"""Runs a few short requests, which compile the blocks, open the communicators and calibrate the engine's costs."""

import time
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image

from impasto.catalog.inputs import Given
from impasto.catalog.model import Model
from impasto.messages import Admit, Command, Decode, Drop, Job, Step
from impasto.request import VOICE_RATE, Noise, Sound
from impasto.worker.device import peak_bytes_of
from impasto.worker.runner import Runner

_ID, _BATCH = "warm-up", 4


@dataclass
class Measurements:
    bytes_per_token: int = 1  # that a step takes on an accelerator
    timings: list[tuple[type, Job, float]] = field(default_factory=list)


def warm_up(runner: Runner, model: Model) -> Measurements:
    device, measured = runner.family.device, Measurements()

    def run(command: Command, timed: Job | None = None) -> None:
        started = time.perf_counter()
        for error in runner.execute(command).failures.values():
            raise error
        if device.type != "cpu":
            torch.accelerator.synchronize()
        if timed:
            measured.timings.append((type(command), timed, time.perf_counter() - started))

    # The compiler tunes its kernels for the first size that it sees, so on a GPU that is a realistic one.
    across = 16 if device.type == "cpu" else 64
    large, small = _job(model, across), _job(model, across // 4)
    run(Admit([large]))
    run(Step([_ID]))
    measured.bytes_per_token += peak_bytes_of(lambda: run(Step([_ID]), large), device) // large.tokens
    run(Decode([_ID]), large)
    run(Admit([small]), small)
    run(Step([_ID]))
    run(Step([_ID]), small)
    run(Decode([_ID]), small)
    # Only a batch tells a forward's fixed cost from that of its rows, and without knowing it the engine forms none.
    run(batch := Admit([replace(small, id=f"{_ID}/{index}") for index in range(_BATCH)]))
    run(Step(batch.ids))
    run(Step(batch.ids), replace(small, tokens=_BATCH * small.tokens, rows=_BATCH * small.rows))
    run(Drop(batch.ids))
    return measured


def _job(model: Model, tokens_across: int) -> Job:
    side, kind = model.token_side * tokens_across, model.family.settings
    prompt = f"warm-up {side}, " + "with a prompt that is long enough to give every rank some of its tokens " * 2
    values = dict(prompt=prompt, negative_prompt=" ", height=side, width=side, num_inference_steps=2)
    settings = kind.model_validate(values | model.family.warm_up)
    pictures = [Image.new("RGB", (side, side), "grey")] * kind.picture_counts(model.checkpoint)[0]
    voices = [Sound(np.zeros((1, 2 * VOICE_RATE), np.float32), VOICE_RATE)] * kind.voice_counts[0]
    given = Given(model.checkpoint, model.token_side, frozenset(values), pictures, voices=voices)
    settings.fit(given)
    settings.take_pictures(given)
    return Job(_ID, settings, Noise(seed=0), settings.tokens(model.token_side), rows=settings.rows)
