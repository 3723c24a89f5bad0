"""LTX-2's decoder, of picture and of sound."""

from dataclasses import dataclass
from typing import Any

import diffusers
from diffusers.models.autoencoders.autoencoder_kl_ltx2_audio import LATENT_DOWNSAMPLE_FACTOR
from diffusers.pipelines import ltx2 as stock_ltx2
from torch import Tensor

from impasto.families.ltx2.diffusion_decoder import load_diffusion_decoder
from impasto.families.ltx2.extras import DIFFUSION_DECODER
from impasto.families.ltx2.settings import LtxSettings
from impasto.models.config_keys import with_defaults
from impasto.models.family import Decoder, Denoised
from impasto.models.loader import Loader
from impasto.models.sampling import generator_of
from impasto.models.vae import LtxVae, own_half
from impasto.request import Noise, Sound


@dataclass(frozen=True)
class LtxDenoised(Denoised):
    noise: Noise | None = None  # for the diffusion decoder. With none, as for a preview, the VAE decodes


def sound_config(loader: Loader) -> dict[str, Any]:
    return with_defaults(loader.checkpoint.config("audio_vae"), diffusers.AutoencoderKLLTX2Audio)


def mel_bins(loader: Loader) -> int:
    """The bins of the sound's latents."""
    return sound_config(loader)["mel_bins"] // LATENT_DOWNSAMPLE_FACTOR


class Ltx2Decoder(Decoder[LtxSettings]):
    """The video's VAE or its diffusion decoder, the sound's VAE and the vocoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, LtxVae(loader))
        self.mel_bins = mel_bins(loader)
        sound_vae = loader.diffusers_model("audio_vae", diffusers.AutoencoderKLLTX2Audio)
        self.sound_vae = loader.load_whole(own_half(sound_vae, loader.stage))
        vocoder = getattr(stock_ltx2, loader.checkpoint.class_name("vocoder"), stock_ltx2.LTX2Vocoder)
        self.vocoder = loader.load_whole(loader.diffusers_model("vocoder", vocoder))
        if DIFFUSION_DECODER in loader.checkpoint.components():
            self.diffusion_decoder = load_diffusion_decoder(loader, self.vae)

    def decode(self, settings: LtxSettings, denoised: Denoised) -> Tensor:
        if not isinstance(denoised, LtxDenoised) or denoised.noise is None:
            return super().decode(settings, denoised)
        latents = self.vae.denormalise(denoised.latents.to(self.dtype))
        return self.diffusion_decoder.decode(latents, generator_of(denoised.noise, self.device)).sample[0]

    def decode_sound(self, settings: LtxSettings, denoised: Denoised) -> Sound | None:
        if not settings.generate_sound or denoised.sound_latents is None:
            return None
        tokens = denoised.sound_latents * self.sound_vae.latents_std + self.sound_vae.latents_mean
        latents = tokens.unflatten(1, (-1, self.mel_bins)).transpose(0, 1)[None].to(self.dtype)
        samples = self.vocoder(self.sound_vae.decoder(latents))[0]
        return Sound(samples.float().cpu().numpy(), self.vocoder.config.output_sampling_rate)

    def final_latents(self, settings: LtxSettings, denoised: Denoised) -> Tensor:
        return self.vae.denormalise(denoised.latents)
