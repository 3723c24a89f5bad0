"""The causal VAEs' norm over channels as one operation, in place of five passes over the picture."""

import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-24  # the stock layer clamps the length at 1e-12


class ChannelNorm(nn.Module):
    """RMS norm over dimension 1."""

    def __init__(self, gamma: nn.Parameter) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, features: Tensor) -> Tensor:
        return F.rms_norm(features.movedim(1, -1), [len(self.gamma)], self.gamma.flatten(), EPS).movedim(-1, 1)


def use_channel_norms(vae: nn.Module) -> None:
    """Replaces each of a causal VAE's norms with a `ChannelNorm`."""
    for name, module in list(vae.named_modules()):
        if isinstance(gamma := getattr(module, "gamma", None), nn.Parameter):
            vae.set_submodule(name, ChannelNorm(gamma))
