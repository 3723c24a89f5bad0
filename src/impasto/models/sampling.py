"""Sampling, for every family: the starting noise, the schedule, the sampler's step and the mask.

A diffusers scheduler does the arithmetic, and is called as the stock pipelines call it.
"""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from impasto.accel.no_waiting import NoWaiting
from impasto.catalog.samplers import Sampler
from impasto.errors import RequestError
from impasto.models.canvas import Mask
from impasto.request import Noise
from impasto.tensors import to_device

_SIZE_SHIFT_DEFAULTS = dict(base_image_seq_len=256, max_image_seq_len=4096, base_shift=0.5, max_shift=1.15)


def pixels_of(image: Image.Image, device: torch.device) -> Tensor:
    """A picture as (1, channels, height, width), from -1 to 1."""
    levels = to_device(torch.from_numpy(np.atleast_3d(np.array(image))), device)
    return levels.permute(2, 0, 1)[None] / 255 * 2 - 1


def draw(noise: Noise, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Noise of each shape, drawn in turn from the output's generator."""
    return draw_in_turn(noise, [(shape, dtype) for shape in shapes], device)[0]


def draw_in_turn(
    noise: Noise, kinds: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device
) -> tuple[list[Tensor], torch.Generator]:
    """Noise of each shape and dtype, and the output's generator after those draws."""
    generator = generator_of(noise, device)
    for _ in range(noise.skip + 1):
        drawn = [
            torch.randn(shape, generator=generator, dtype=dtype, device=generator.device) for shape, dtype in kinds
        ]
    return [each.to(device) for each in drawn], generator


def sample_of(mean: Tensor, deviation: Tensor, generator: torch.Generator) -> Tensor:
    """A draw from a VAE's distribution of latents."""
    drawn = torch.randn(mean.shape, generator=generator, dtype=mean.dtype, device=generator.device)
    return mean + deviation * to_device(drawn, mean.device)


def generator_of(noise: Noise, device: torch.device) -> torch.Generator:
    """A new generator, with the output's seed or state."""
    if noise.on_device and device.type == "cpu":
        raise RequestError(
            "generator_device names an accelerator, and this model runs on a CPU", param="generator_device"
        )
    generator = torch.Generator(device if noise.on_device else "cpu")
    if noise.state is None:
        return generator.manual_seed(noise.seed or 0)
    return generator.set_state(torch.frombuffer(bytearray(noise.state), dtype=torch.uint8))


def continued_from(noise: Noise, generator: torch.Generator) -> Noise:
    """The output's noise, whose next draws go on from where this generator has stopped."""
    return replace(noise, state=generator.get_state().numpy().tobytes())


def initial_latents(
    noise: Noise,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    pack: Callable[[Tensor], Tensor] = lambda latents: latents,
) -> Tensor:
    """Noise of `shape`, then packed. Latents that the caller gives are already packed, as in diffusers."""
    if noise.latents is not None:
        expected = tuple(pack(torch.empty(shape, device="meta")).shape)
        if noise.latents.shape != expected:
            raise RequestError(
                f"latents must have shape {expected} at this size (got {noise.latents.shape})", param="latents"
            )
        return torch.tensor(noise.latents).to(device, dtype)
    return pack(*draw(noise, [shape], dtype, device))


@dataclass(frozen=True)
class Schedule:
    """What a family asks of the checkpoint's scheduler: the arguments that its stock pipeline passes.

    A request's `sample_solver`, `sigmas`, `timesteps` and `flow_shift` are laid over it, in `schedulers`.
    """

    steps: int
    sigmas: Any = None  # before any shift, as a list or an array; None leaves the spacing to the scheduler
    mu: float | None = None  # for a scheduler that shifts by the picture's size
    shift: float | None = None  # in place of the scheduler's own
    timesteps: Tensor | None = None  # in place of those that the scheduler derives from the sigmas
    needs_begin_index: bool = True  # the stock pipeline fails with a scheduler that cannot be told where to begin
    yields_spacing: bool = False  # the stock pipeline withholds its sigmas from a scheduler with `use_flow_sigmas`
    sampler: Sampler | None = None  # in place of the checkpoint's scheduler
    shift_only: bool = False  # nothing in the scheduler's config may stretch or respace the sigmas


def even_sigmas(steps: int) -> np.ndarray:
    return np.linspace(1.0, 1 / steps, steps)


def size_shift(config: Mapping[str, Any], image_tokens: int, **defaults: float) -> float:
    """A scheduler's `mu`, which grows in a straight line with the picture. `defaults` are for keys that it lacks."""
    line = {key: config.get(key, default) for key, default in (_SIZE_SHIFT_DEFAULTS | defaults).items()}
    slope = (line["max_shift"] - line["base_shift"]) / (line["max_image_seq_len"] - line["base_image_seq_len"])
    return line["base_shift"] + slope * (image_tokens - line["base_image_seq_len"])


@dataclass(frozen=True)
class LastStep:
    """What went into the last step, from which a preview is made."""

    latents: Tensor
    velocity: Tensor


@dataclass(kw_only=True)
class Trajectory:
    """One sample on its way from noise to a picture.

    A step is one prediction, so a second-order scheduler takes more of them than the request asked for.
    """

    latents: Tensor
    scheduler: Any  # this sample's own
    timesteps: list[float]  # one for each step; on the host, so that choosing by them never waits for the device
    sigmas: list[float]  # the share of noise before each step, and after the last
    seed: int  # for a scheduler that draws noise
    step: int = 0  # how many are done
    previous: LastStep | None = None
    mask: Mask | None = None
    steps_left_out: int = 0  # of the scheduler's, before the first of `timesteps`

    @classmethod
    def start(cls, scheduler: Any, latents: Tensor, noise: Noise, **fields: Any) -> Self:
        """A trajectory before its first step. `scheduler` comes from `new_scheduler`; `fields` are a subclass's."""
        timesteps = scheduler.timesteps.tolist()
        sigmas = _sigmas_of(scheduler)
        scheduler.timesteps = to_device(scheduler.timesteps, latents.device)
        seed = zlib.crc32(repr((noise.seed, noise.state, noise.skip)).encode())
        return cls(latents=latents, scheduler=scheduler, timesteps=timesteps, sigmas=sigmas, seed=seed, **fields)

    @property
    def timestep(self) -> Tensor:
        """The next step's timestep, on the device."""
        return self.scheduler.timesteps[self.steps_left_out + self.step]

    @property
    def sigma(self) -> float:
        """The share of noise in the latents."""
        return self.sigmas[self.step]

    def leave_out(self, steps: int) -> None:
        """Starts after so many of the steps that were asked for, each of which the scheduler may split in several."""
        self.steps_left_out = steps * self.scheduler.order
        self.timesteps = self.timesteps[self.steps_left_out :]
        self.sigmas = self.sigmas[self.steps_left_out :]
        if hasattr(self.scheduler, "set_begin_index"):
            self.scheduler.set_begin_index(self.steps_left_out)

    def take_step(self, velocity: Tensor) -> None:
        """Moves the latents one timestep along this velocity."""
        self.previous = LastStep(self.latents, velocity)
        options = self._noise_options()
        with NoWaiting():
            self.latents = self.scheduler.step(velocity, self.timestep, self.latents, return_dict=False, **options)[0]
        self.step += 1
        if self.mask is not None:
            self.latents = self.mask.apply(self.latents, self.sigma)

    def foreseen(self) -> Self:
        """The picture so far: a flow is nearly straight, so this follows the last velocity down to no noise."""
        if self.previous is None or self.step == len(self.timesteps):
            return self
        clean = self.previous.latents.float() - self.sigmas[self.step - 1] * self.previous.velocity.float()
        clean = clean.type_as(self.latents)
        return replace(self, latents=clean if self.mask is None else self.mask.apply(clean, sigma=0.0))

    def _noise_options(self) -> dict[str, torch.Generator]:
        """The generator for a scheduler that draws noise, where stock lets it use the global one.

        It follows from the seed and the step, so the noise is the same on every rank, and after a move.
        """
        if not _takes_generator(type(self.scheduler).step):
            return {}
        return {"generator": torch.Generator().manual_seed(zlib.crc32(self.step.to_bytes(4), self.seed))}


@cache
def _takes_generator(step: Callable[..., Any]) -> bool:
    return "generator" in inspect.signature(step).parameters


def _sigmas_of(scheduler: Any) -> list[float]:
    """The share of noise before each step, and after the last.

    The last is zero even where the scheduler stops short of that, so that a mask keeps the picture itself.
    """
    steps = len(scheduler.timesteps)
    sigmas = getattr(scheduler, "sigmas", None)
    if sigmas is None or len(sigmas) < steps:
        sigmas = scheduler.timesteps / scheduler.config.get("num_train_timesteps", 1000)
    return [*sigmas[:steps].tolist(), 0.0]
