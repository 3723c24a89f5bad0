"""MMAudio's 16 kHz autoencoder and vocoder: diffusers' classes, with what the original files need changed."""

from math import log, sqrt
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.autoencoder_mmaudio import MMAudioAutoencoder, MMAudioMelSpectrogram, normalize
from torch import Tensor, nn

from impasto.models.loader import Loader
from impasto.models.vae import own_half
from impasto.request import VOICE_RATE

_WINDOW = 1024
_HOP = 256
LATENTS_PER_SECOND = VOICE_RATE / (2 * _HOP)


class _TanhConvolution(nn.Conv1d):
    """The vocoder's last layer, which keeps its samples between -1 and 1."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).tanh()


def stored_vocoder(config: dict[str, Any]) -> Any:
    """The vocoder as it is stored, with each convolution's weight as a direction and a length."""
    vocoder = diffusers.MMAudioVocoder(**config)
    vocoder.conv_post = _TanhConvolution(vocoder.conv_post.in_channels, 1, 7, padding=3)
    for convolution in _convolutions(vocoder):
        convolution.weight_v = convolution.weight
        convolution.weight_g = nn.Parameter(torch.ones(len(convolution.weight), 1, 1))
        del convolution.weight
    return vocoder


def _convolutions(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.Conv1d | nn.ConvTranspose1d)]


def _own_half_of_vae(loader: Loader) -> Any:
    """The stage's half of the autoencoder, loaded. It is in float32, since it is small and runs once."""
    config = loader.checkpoint.config("sound_vae")
    stock = loader.model("sound_vae", lambda: MMAudioAutoencoder(**config), torch.float32)
    stock = loader.load_whole(own_half(stock, loader.stage))
    for convolution in _convolutions(stock):
        convolution.weight.copy_(normalize(convolution.weight) / sqrt(convolution.weight[0].numel()))
    return stock


class SoundEncoder(nn.Module):
    """From samples, (1, samples), to latents, (latents, channels)."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        config = loader.checkpoint.config("sound_vae")
        self.channels: int = config["latent_channels"]
        self.mel = loader.load_whole(MMAudioMelSpectrogram(VOICE_RATE, _WINDOW, config["mel_bins"], _HOP))
        self.stock = _own_half_of_vae(loader)

    def forward(self, samples: Tensor) -> Tensor:
        return self.stock.encode(self.mel(samples) / log(10))[0, : self.channels].T


class SoundDecoder(nn.Module):
    """From latents, (latents, channels), to samples, (1, samples)."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.stock = _own_half_of_vae(loader)
        config = loader.checkpoint.config("vocoder")
        self.vocoder = loader.load_whole(loader.model("vocoder", lambda: stored_vocoder(config), torch.float32))
        for convolution in _convolutions(self.vocoder):
            direction = convolution.weight_v / torch.linalg.vector_norm(convolution.weight_v, dim=(1, 2), keepdim=True)
            convolution.weight = nn.Parameter(convolution.weight_g * direction, requires_grad=False)
            del convolution.weight_v, convolution.weight_g

    def forward(self, latents: Tensor) -> Tensor:
        return self.vocoder(self.stock.decode(latents.T[None])).sample[0]
