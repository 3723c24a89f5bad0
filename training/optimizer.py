"""The training loop's optimizers."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn


def _orthogonalised(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. torch.optim.Muon runs it in bfloat16, which most CPUs emulate slowly."""
    matrix = update.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix.T if tall else matrix
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    scale = 0.2 * max(matrix.shape) ** 0.5  # the size of an AdamW update, so that one learning rate serves both
    return scale * (matrix.T if tall else matrix).reshape(update.shape)


def fit(
    model: nn.Module, loss: Callable[[float], Tensor], steps: int, rate: float, muon: Callable[[str], bool]
) -> None:
    """Minimise `loss(progress)`: Muon for the matrices whose name `muon` accepts, AdamW for the rest."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    momenta = {weight: torch.zeros_like(weight) for name, weight in trained.items() if weight.ndim > 1 and muon(name)}
    rest = [weight for weight in trained.values() if weight not in momenta]
    adam = torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0.0, foreach=True)
    started = time.monotonic()
    recent = 0.0
    for step in range(1, steps + 1):
        step_rate = rate * min(step / 50, 1.0, 0.02 + 2 * (1 - step / steps))  # warms up, holds, then decays
        value = loss(step / steps)
        model.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(trained.values(), 1.0, foreach=True)
        adam.param_groups[0]["lr"] = step_rate / 2
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                if weight.grad is not None:
                    momentum.lerp_(weight.grad, 0.08)
                    update = _orthogonalised(weight.grad.lerp(momentum, 0.92))
                    weight.mul_(1 - 0.02 * step_rate).sub_(update, alpha=step_rate)
        recent += value.item()
        if step % 50 == 0:
            print(f"step {step}/{steps}  loss {recent / 50:.4f}  {time.monotonic() - started:.0f} s", flush=True)
            recent = 0.0
