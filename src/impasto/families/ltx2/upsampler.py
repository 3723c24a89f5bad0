"""The latent upsampler, which enlarges a two-stage run's first result before that is refined."""

import diffusers
from torch import Tensor, nn

from impasto.families.ltx2.extras import UPSAMPLER
from impasto.models.loader import Loader


class Upsampler(nn.Module):
    """Doubles the width and the height of latents. It is small, so every rank does all of that."""

    def __init__(self, loader: Loader, channels: int) -> None:
        super().__init__()
        kind = diffusers.LTX2LatentUpsamplerModel
        doubling = dict(spatial_upsample=True, temporal_upsample=False, rational_spatial_scale=2.0)
        loader.require(UPSAMPLER, kind, in_channels=channels, **doubling)
        self.network = loader.load_whole(loader.diffusers_model(UPSAMPLER, kind))
        self.dtype = loader.dtype
        vae = loader.diffusers_model("vae", diffusers.AutoencoderKLLTX2Video)
        vae.encoder = None
        vae.decoder = None
        self.statistics = loader.load_whole(vae)

    def forward(self, latents: Tensor) -> Tensor:
        """From normalised latents to normalised ones. The network knows them as the VAE does."""
        mean = self.statistics.latents_mean.view(-1, 1, 1, 1)
        spread = self.statistics.latents_std.view(-1, 1, 1, 1)
        scale = self.statistics.config.scaling_factor
        larger = self.network((latents * spread / scale + mean).to(self.dtype))
        return ((larger - mean) * scale / spread).to(self.dtype)
