"""Pixels, starting noise and schedules, made exactly as the stock pipelines make them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from impasto.catalog.settings import FlowSettings
from impasto.errors import RequestError
from impasto.parallel.group import to_device
from impasto.request import Noise


def pixels_of(image: Image.Image, device: torch.device) -> Tensor:
    """(1, channels, height, width), from -1 to 1."""
    levels = to_device(torch.from_numpy(np.atleast_3d(np.array(image))), device)
    return levels.permute(2, 0, 1)[None] / 255 * 2 - 1


def draw(noise: Noise, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """One after another from the output's generator."""
    generator = generator_of(noise, device)
    for _ in range(noise.skip + 1):
        drawn = [torch.randn(shape, generator=generator, dtype=dtype, device=generator.device) for shape in shapes]
    return [each.to(device) for each in drawn]


def generator_of(noise: Noise, device: torch.device) -> torch.Generator:
    if noise.on_device and device.type == "cpu":
        raise RequestError("generator_device names an accelerator, and this model runs on a CPU")
    generator = torch.Generator(device if noise.on_device else "cpu")
    if noise.state is None:
        return generator.manual_seed(noise.seed or 0)
    return generator.set_state(torch.frombuffer(bytearray(noise.state), dtype=torch.uint8))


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
            raise RequestError(f"latents must have shape {expected} at this size (got {noise.latents.shape})")
        return torch.tensor(noise.latents).to(device, dtype)
    return pack(*draw(noise, [shape], dtype, device))


def even_sigmas(settings: FlowSettings) -> list[float]:
    steps = settings.num_inference_steps
    return settings.sigmas or np.linspace(1.0, 1 / steps, steps).tolist()


def fresh_scheduler(pattern: Any, **changes: Any) -> Any:
    """A scheduler like `pattern`, with the changes that are not None."""
    return type(pattern).from_config(
        pattern.config, **{key: value for key, value in changes.items() if value is not None}
    )


def flow_scheduler(
    pattern: Any, sigmas: list[float] | int, image_tokens: int, shift: float | None = None, mu: float | None = None
) -> Any:
    """A flow-matching schedule, shifted by the picture's size where the checkpoint asks for that.

    `sigmas` may be a count of steps, for the scheduler to space.
    """
    ends_as_noise = sigmas == 1 if isinstance(sigmas, int) else sigmas[-1] > 0.999
    scheduler = fresh_scheduler(
        pattern,
        shift=shift,
        use_dynamic_shifting=None if shift is None else False,
        shift_terminal=0.0 if ends_as_noise else None,  # as a lone step does; stretching it divides zero by zero
    )
    config = scheduler.config
    slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
    mu = config.base_shift + slope * (image_tokens - config.base_image_seq_len) if mu is None else mu
    scheduler.set_timesteps(**{"num_inference_steps" if isinstance(sigmas, int) else "sigmas": sigmas}, mu=mu)
    return scheduler
