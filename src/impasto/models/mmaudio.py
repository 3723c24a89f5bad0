"""MMAudio's 16 kHz autoencoder and vocoder: diffusers' classes, with what the original files need changed."""

from math import log, sqrt
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.autoencoder_mmaudio import MMAudioAutoencoder, MMAudioMelSpectrogram, normalize
from torch import Tensor, nn

from impasto.models.loader import Loader
from impasto.request import VOICE_RATE

_WINDOW, _HOP = 1024, 256
LATENTS_PER_SECOND = VOICE_RATE / (2 * _HOP)


class _Squashed(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).tanh()


def stored_vocoder(config: dict[str, Any]) -> Any:
    """Each convolution's weight is stored as a direction and a length."""
    vocoder = diffusers.MMAudioVocoder(**config)
    vocoder.conv_post = _Squashed(vocoder.conv_post.in_channels, 1, 7, padding=3)
    for convolution in _convolutions(vocoder):
        convolution.weight_v = convolution.weight
        convolution.weight_g = nn.Parameter(torch.ones(len(convolution.weight), 1, 1))
        del convolution.weight
    return vocoder


def _convolutions(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.Conv1d | nn.ConvTranspose1d)]


class SoundVae(nn.Module):
    """In float32, since it is small and runs once."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        config = loader.checkpoint.config
        self.channels: int = config("sound_vae")["latent_channels"]
        self.mel = loader.load_whole(MMAudioMelSpectrogram(VOICE_RATE, _WINDOW, config("sound_vae")["mel_bins"], _HOP))
        self.stock = loader.load_whole(
            loader.model("sound_vae", lambda: MMAudioAutoencoder(**config("sound_vae")), torch.float32)
        )
        for convolution in _convolutions(self.stock):
            convolution.weight.copy_(normalize(convolution.weight) / sqrt(convolution.weight[0].numel()))
        self.vocoder = loader.load_whole(
            loader.model("vocoder", lambda: stored_vocoder(config("vocoder")), torch.float32)
        )
        for convolution in _convolutions(self.vocoder):
            direction = convolution.weight_v / torch.linalg.vector_norm(convolution.weight_v, dim=(1, 2), keepdim=True)
            convolution.weight = nn.Parameter(convolution.weight_g * direction, requires_grad=False)
            del convolution.weight_v, convolution.weight_g

    def latents_of(self, samples: Tensor) -> Tensor:
        """(1, samples) to (latents, channels)."""
        return self.stock.encode(self.mel(samples) / log(10))[0, : self.channels].T

    def decode(self, latents: Tensor) -> Tensor:
        return self.vocoder(self.stock.decode(latents.T[None])).sample[0]
