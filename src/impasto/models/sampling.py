"""Starting noise and schedules, drawn exactly as the stock pipelines draw them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from impasto.errors import RequestError
from impasto.request import Noise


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
    if noise.on_device and device.type == "cpu":
        raise RequestError("generator_device names an accelerator, and this model runs on a CPU")
    generator = torch.Generator(device if noise.on_device else "cpu")
    if noise.state is not None:
        generator.set_state(torch.frombuffer(bytearray(noise.state), dtype=torch.uint8))
    else:
        generator.manual_seed(noise.seed or 0)
    for _ in range(noise.skip + 1):
        latents = torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)
    return pack(latents.to(device))


def fresh_scheduler(pattern: Any, **changes: Any) -> Any:
    """A scheduler like `pattern`, with the changes that are not None."""
    return type(pattern).from_config(
        pattern.config, **{key: value for key, value in changes.items() if value is not None}
    )


def flow_scheduler(pattern: Any, sigmas: Sequence[float], image_tokens: int, shift: float | None = None) -> Any:
    """A flow-matching schedule, shifted by the picture's size where the checkpoint asks for that."""
    scheduler = fresh_scheduler(
        pattern,
        shift=shift,
        use_dynamic_shifting=None if shift is None else False,
        shift_terminal=0.0 if sigmas[-1] == 1 else None,  # stretching a lone step divides zero by zero
    )
    config = scheduler.config
    slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
    mu = config.base_shift + slope * (image_tokens - config.base_image_seq_len)
    scheduler.set_timesteps(sigmas=sigmas, mu=mu)
    return scheduler
