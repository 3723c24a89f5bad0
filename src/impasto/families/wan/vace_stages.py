"""Wan VACE: a clip from text, steered by a control clip with its mask, and by reference pictures."""

from dataclasses import replace

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from impasto.catalog.inputs import Footage, Picture
from impasto.families.wan.stages import Umt5Encoder, WanDecoder, WanDenoiser, transformers_of
from impasto.families.wan.vace_blocks import VaceCondition, VaceTransformer
from impasto.families.wan.vace_settings import VaceSettings
from impasto.models.canvas import clip_pixels
from impasto.models.config_keys import with_defaults
from impasto.models.family import Denoised, Encoded, Stages, State
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, pixels_of
from impasto.models.vae import latent_channels
from impasto.models.wan_blocks import to_patches
from impasto.request import Noise
from impasto.tensors import to_device

Shape = tuple[int, int, int]  # frames, height, width

_GREY = 128 / 255 * 2 - 1  # between keyframes, as in diffusers' example and in vLLM-Omni


class VaceEncoder(Umt5Encoder[VaceSettings]):
    """UMT5, and the VAE's encoder for the control: the clip's kept part, its changing part, and the mask."""

    def encode(self, settings: VaceSettings) -> Encoded:
        limit = settings.max_sequence_length
        texts = tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts)
        inputs = settings.inputs
        shape = settings.frames_made, settings.height, settings.width
        mask = inputs.mask_footage or (inputs.mask and Picture.of(inputs.mask))
        clip = self.cached(self.encode_clip, shape, inputs.footage, mask, settings.keyframes)
        references = [self.cached(self.encode_reference, each, shape[1:]) for each in settings.references]
        # As in stock, the last reference comes first. Each is all kept, so its other channels are zero.
        frames = [F.pad(each, (0, 0, 0, 0, 0, 0, 0, clip.shape[1] - each.shape[1])) for each in reversed(references)]
        return Encoded(texts, references=(torch.cat([*frames, clip], dim=2).to(self.dtype),))

    def encode_clip(
        self, shape: Shape, footage: Footage | None, mask: Footage | Picture | None, keyframes: dict[int, Picture]
    ) -> Tensor:
        """The control of the clip's own frames: (1, channels, latent frames, rows, columns)."""
        may_change = self._mask_shares(mask, shape)
        if mask is None and not keyframes:  # nothing is kept
            kept = self.cached(self.encode_blank, shape)
            changing = self.vae.latents_of(clip_pixels(footage.frames, self.device)) if footage else kept
            return torch.cat([kept, changing, self._folded(may_change, kept)], dim=1)
        if footage is None:
            pixels = torch.full((1, 3, *shape), _GREY, device=self.device)
        else:
            pixels = clip_pixels(footage.frames, self.device)
        for frame, picture in keyframes.items():
            pixels.select(2, frame).copy_(pixels_of(picture.image, self.device))
            may_change.select(0, frame).zero_()
        changes = may_change > 0.5
        kept = self.vae.latents_of(pixels * ~changes)
        changing = self.vae.latents_of(pixels.mul_(changes))
        return torch.cat([kept, changing, self._folded(may_change, kept)], dim=1)

    def encode_blank(self, shape: Shape) -> Tensor:
        return self.vae.latents_of(torch.zeros(1, 3, *shape, device=self.device))

    def encode_reference(self, picture: Picture, size: tuple[int, int]) -> Tensor:
        """The latents of the picture, fitted into the middle of a white frame of this height and width."""
        own = picture.image.height, picture.image.width
        scale = min(size[0] / own[0], size[1] / own[1])
        height, width = (max(1, int(side * scale)) for side in own)
        pixels = F.interpolate(pixels_of(picture.image, self.device), (height, width), mode="bilinear")
        top = (size[0] - height) // 2
        left = (size[1] - width) // 2
        margins = left, size[1] - width - left, top, size[0] - height - top
        return self.vae.latents_of(F.pad(pixels, margins, value=1.0).unsqueeze(2))

    def _mask_shares(self, mask: Footage | Picture | None, shape: Shape) -> Tensor:
        """For each pixel of the clip, from 0 where it is kept to 1 where it may change."""
        if mask is None:
            return torch.ones(shape, device=self.device)
        if isinstance(mask, Footage):
            return to_device(torch.tensor(mask.frames[..., 0]), self.device) / 255
        return ((pixels_of(mask.image, self.device)[0] + 1) / 2).repeat(shape[0], 1, 1)

    def _folded(self, mask: Tensor, latents: Tensor) -> Tensor:
        """The mask in the latents' shape: one frame stands for each of theirs, with a channel for each pixel of one."""
        folded = F.pixel_unshuffle(mask[:, None], self.vae.zoom).transpose(0, 1)
        return F.interpolate(folded[None], latents.shape[2:], mode="nearest-exact")


class VaceDenoiser(WanDenoiser[VaceSettings]):
    """Wan's denoiser, whose rows carry the control."""

    stock_class = diffusers.WanVACETransformer3DModel
    network_class = VaceTransformer

    def __init__(self, loader: Loader) -> None:
        names = transformers_of(loader)
        layers = with_defaults(loader.checkpoint.config(names[0]), self.stock_class)["vace_layers"]
        channels = latent_channels(loader, diffusers.AutoencoderKLWan)
        control_channels = 2 * channels + (loader.token_side // 2) ** 2
        for name in names:
            loader.require(name, self.stock_class, in_channels=channels, vace_in_channels=control_channels)
            loader.require(name, self.stock_class, image_dim=None, added_kv_proj_dim=None, vace_layers=layers)
        super().__init__(loader)
        self.control_blocks = len(layers)

    def schedule(self, settings: VaceSettings, image_tokens: int) -> Schedule:
        return replace(super().schedule(settings, image_tokens), needs_begin_index=False)

    def prepare(self, settings: VaceSettings, encoded: Encoded, noise: Noise) -> State[VaceSettings]:
        state = super().prepare(settings, Encoded(encoded.texts), noise)
        control = to_patches(encoded.references[0])
        scales = torch.tensor(settings.conditioning_scale, dtype=self.dtype).expand(self.control_blocks)
        scales = to_device(scales.contiguous(), self.device)
        state.conditions = [
            VaceCondition(each.text, each.image_rope, control=control, scales=scales) for each in state.conditions
        ]
        return state


class VaceDecoder(WanDecoder[VaceSettings]):
    """It leaves out the references' frames. As in stock, a request for latents gets them too."""

    def decode(self, settings: VaceSettings, denoised: Denoised) -> Tensor:
        return super().decode(settings, Denoised(denoised.latents[:, :, len(settings.references) :]))


Vace = Stages(VaceEncoder, VaceDenoiser, VaceDecoder)
