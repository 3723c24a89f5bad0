"""FLUX.1's two editors. Kontext reads its picture as more tokens, and Fill as more channels of each token."""

from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from impasto.catalog.inputs import Picture
from impasto.families.flux1.settings import Flux1Settings
from impasto.families.flux1.stages import Flux1Denoiser, Flux1Encoder
from impasto.models.canvas import noised, white_pixels
from impasto.models.family import Branch, Encoded, Stages, State
from impasto.models.joint import PackedImageDecoder, pack
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, draw, pixels_of
from impasto.request import Noise


class EditDenoiser(Flux1Denoiser):
    """FLUX.1's denoiser, as the editors' pipelines run it."""

    samples_canvas = False  # Kontext takes the mean, and Fill makes all its draws in `prepare`

    def schedule(self, settings: Flux1Settings, image_tokens: int) -> Schedule:
        return replace(super().schedule(settings, image_tokens), yields_spacing=False)


class FillEncoder(Flux1Encoder):
    """Adds, as the two `references`, the mean and the deviation of the latents of the picture with its hole."""

    def encode(self, settings: Flux1Settings) -> Encoded:
        assert settings.inputs.mask is not None
        masked = self.cached(self.distribution_with_hole, settings.inputs.canvas, Picture.of(settings.inputs.mask))
        return replace(self.encode_prompts(settings), references=masked)

    def distribution_with_hole(self, picture: Picture, mask: Picture) -> tuple[Tensor, Tensor]:
        is_kept = 1 - white_pixels(mask.image, self.device)
        pixels = pixels_of(picture.image, self.device) * is_kept
        return self.vae.distribution_of(pixels.clone(memory_format=torch.channels_last))  # so it rounds as in stock


class FillDenoiser(EditDenoiser):
    """Each token also holds the picture with its hole, and the mask's own pixels. The model keeps the rest itself."""

    def stock_transformer(self, loader: Loader) -> Any:
        kind = diffusers.FluxTransformer2DModel
        patch = 4 * self.channels
        loader.require(
            "transformer", kind, in_channels=2 * patch + self.token_side**2, out_channels=patch, patch_size=1
        )
        return loader.diffusers_model("transformer", kind)

    def prepare(self, settings: Flux1Settings, encoded: Encoded, noise: Noise) -> State[Flux1Settings]:
        assert encoded.canvas is not None and encoded.canvas_deviation is not None and settings.inputs.mask is not None
        state = super().prepare(settings, replace(encoded, references=()), noise)
        state.leave_out(settings.num_inference_steps - settings.steps_run)
        shape = tuple(encoded.canvas.shape)
        if noise.latents is None:
            for_canvas, pure_noise, for_masked = draw(noise, [shape] * 3, self.dtype, self.device)
            canvas = encoded.canvas + encoded.canvas_deviation * for_canvas
            state.latents = noised(pack(canvas), pack(pure_noise), state.sigma)
        else:  # the caller's own start, which stock takes as it is
            (for_masked,) = draw(noise, [shape], self.dtype, self.device)
        mean, deviation = encoded.references
        mask = F.pixel_unshuffle(white_pixels(settings.inputs.mask, self.device), self.token_side // 2)
        state.references = pack(torch.cat([mean + deviation * for_masked, mask.to(self.dtype)], dim=1))[0]
        return state

    def start_from_canvas(self, state: State[Flux1Settings], encoded: Encoded) -> None:
        """`prepare` has done so, and no step lays the canvas over its result."""

    def branches(self, state: State[Flux1Settings]) -> list[Branch]:
        assert state.references is not None
        return self.modulated(state, torch.cat([state.latents[0], state.references], dim=1))


Kontext = Stages(Flux1Encoder, EditDenoiser, PackedImageDecoder)
Fill = Stages(FillEncoder, FillDenoiser, PackedImageDecoder)
