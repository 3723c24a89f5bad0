"""Runs a causal video VAE on one frame with 2D convolutions.

A causal kernel meets the first frame with its last time slice only; the other slices see zero padding.
"""

import torch
from torch import Tensor, nn


class FrameConv(nn.Conv2d):
    """Stands in for a causal 3D convolution on input of shape (batch, channels, 1, height, width)."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.squeeze(2)).unsqueeze(2)


def use_frame_convolutions(vae: nn.Module) -> None:
    """Replaces every causal convolution. From then on call the encoder and decoder with no feature cache."""
    for name, causal in list(vae.named_modules()):
        if not isinstance(causal, nn.Conv3d):
            continue
        _, height, width = causal.kernel_size
        conv = FrameConv(
            causal.in_channels, causal.out_channels, (height, width), padding=(height // 2, width // 2), device="meta"
        )
        last_slice = causal.weight.detach()[:, :, -1].clone(memory_format=torch.channels_last)
        conv.weight = nn.Parameter(last_slice, requires_grad=causal.weight.requires_grad)
        conv.bias = causal.bias
        vae.set_submodule(name, conv)
