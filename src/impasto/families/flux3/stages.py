"""FLUX 3: Qwen3-VL reads a caption, which an upsampler may first write, and input pictures are more tokens."""

from dataclasses import replace
from math import ceil
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.catalog.checkpoint import INDEX
from impasto.catalog.inputs import Picture
from impasto.errors import RequestError
from impasto.families.flux3.blocks import Flux3Condition, Refiner, Transformer
from impasto.families.flux3.pictures import padded
from impasto.families.flux3.settings import TEXT_LAYERS, TEXT_MULTIPLE, UPSAMPLER, Flux3Settings
from impasto.families.flux3.upsampler import Upsampler
from impasto.models.config_keys import require
from impasto.models.family import Condition, Decoder, Denoised, Encoded, Stages, State
from impasto.models.joint import Grid, JointDenoiser, JointEncoder, noise_in_patches, pack
from impasto.models.loader import Loader
from impasto.models.modulation import StepModulation, with_ends
from impasto.models.qwen3_vl import Qwen3Vl
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, even_sigmas
from impasto.models.vae import Flux2Vae
from impasto.request import Noise

_TOKEN_SPACING = 0.5  # between the positions of a picture's neighbouring tokens
_PADDING_POSITION = 1  # in the text encoder, as in training


class Flux3Encoder(JointEncoder[Flux3Settings]):
    """Any upsampler, Qwen3-VL up to the deepest layer that is read, and the VAE's encoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.processor = loader.tokenizer("tokenizer")
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.text_encoder = Qwen3Vl(loader, max(TEXT_LAYERS))
        self.upsampler = Upsampler(loader) if UPSAMPLER in loader.checkpoint.components() else None
        self.vae = Flux2Vae(loader)

    def encode(self, settings: Flux3Settings) -> Encoded:
        inputs = settings.inputs
        if len(inputs.references) == 1:
            reference = Picture.of(padded(inputs.references[0].image, self.token_side))
            settings = settings.derive(_inputs=replace(inputs, references=(reference,)))
        if self.upsampler is None or not settings.enable_prompt_rewrite:
            return super().encode(settings)
        request = settings.prompt, inputs.vision_inputs, settings.boxes, settings.max_new_tokens
        caption = self.cached(self.upsampler.caption, *request)
        return replace(super().encode(settings.derive(prompt=caption)), revised_prompt=caption)

    def encode_prompts(self, settings: Flux3Settings) -> Encoded:
        limit = settings.max_sequence_length
        layers = settings.text_encoder_out_layers
        if max(layers) > self.text_encoder.depth:
            raise RequestError(
                f"text_encoder_out_layers must be at most {self.text_encoder.depth}", param="text_encoder_out_layers"
            )
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, limit, layers) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, max_tokens: int, layers: tuple[int, ...]) -> Tensor:
        """These layers' features, side by side. The encoder masks the padding, but the model attends to it."""
        turn = {"role": "user", "content": prompt}
        chat = self.processor.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        ids = self.tokenizer(chat, max_length=max_tokens, truncation=True, return_tensors="pt").input_ids
        count = ids.shape[1]
        padding = 0, min(ceil(count / TEXT_MULTIPLE) * TEXT_MULTIPLE, max_tokens) - count
        inputs = dict(
            input_ids=F.pad(ids, padding, value=self.tokenizer.pad_token_id),
            attention_mask=F.pad(torch.ones_like(ids), padding),
            position_ids=F.pad(torch.arange(count)[None], padding, value=_PADDING_POSITION),
        )
        return self.text_encoder(inputs, layers).flatten(1)


class Flux3Denoiser(JointDenoiser[Flux3Settings]):
    """The base model's transformer, with each picture on its own plane of positions."""

    is_flow_map = False

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKLFlux2)
        kind = diffusers.Flux3Transformer2DModel
        checkpoint = loader.checkpoint
        require(checkpoint.index_file, checkpoint.read(INDEX), guider=None)  # a request's scale stands for it
        channels = dict(in_channels=4 * self.channels, cond_in_channels=4 * self.channels)
        loader.require("transformer", kind, **channels, flow_map=self.is_flow_map)
        stock = loader.diffusers_model("transformer", kind, unneeded=[r"repa_projectors\..+"])  # for training
        self.config = stock.config
        self.embed_text = loader.load_text_side(stock.context_embedder)
        self.embed_references = loader.load_whole(stock.x_embedders["image_cond"])
        self.refiner = None if self.is_flow_map else loader.load_transformer(Refiner(stock, loader.split))
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stock, loader))])

    def schedule(self, settings: Flux3Settings, image_tokens: int) -> Schedule:
        return Schedule(settings.num_inference_steps, even_sigmas(settings.num_inference_steps))

    def conditions(self, settings: Flux3Settings, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        ropes = [self._picture_rope(sides, -index) for index, sides in enumerate(grids)]
        references = None
        if encoded.references:
            latents = torch.cat([pack(each)[0] for each in encoded.references])
            references = self._refined("reference", self.embed_references(latents), torch.cat(ropes[1:]))
        image_rope = torch.cat(ropes)
        conditions: list[Condition] = []
        for features in encoded.texts:
            text_rope = self._rope(grid(range(1), range(1), range(1), range(len(features)), device=self.device))
            text = self._refined("text", self.embed_text(features), text_rope)
            conditions.append(Flux3Condition(text, image_rope, text_rope, references=references))
        return conditions

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return noise_in_patches(noise, shape, torch.float32, self.device).to(self.dtype)

    def network_time(self, timestep: Tensor) -> Tensor:
        return (timestep / 1000).to(self.dtype) * 1000  # rounds as stock does

    def modulation_times(self, state: State[Flux3Settings]) -> Tensor:
        return with_ends(super().modulation_times(state))

    def _refined(self, mode: str, features: Tensor, rope: Tensor) -> Tensor:
        """The features after their mode's own blocks, where those need not run in every step."""
        if self.refiner is None:
            return features
        modulation: Any = self.networks[0].modulation
        (at_zero,) = modulation(torch.zeros(1, 2, device=self.device))
        table, _, _ = modulation.block_tables([StepModulation(at_zero, None)])
        return self.refiner(mode, features, rope, table)

    def _picture_rope(self, sides: Grid, plane: int) -> Tensor:
        positions = grid(range(1), *map(range, sides), range(plane, plane + 1), device=self.device).float()
        positions[:, 1:3] *= _TOKEN_SPACING
        return self._rope(positions)

    def _rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.config.axes_dims_rope, self.config.rope_theta)


class Flux3DistilledDenoiser(Flux3Denoiser):
    """The distilled transformer, which predicts the mean velocity over a whole step."""

    is_flow_map = True


class Flux3Decoder(Decoder[Flux3Settings]):
    """FLUX.2's VAE. An edit of one picture is cut back to that picture's size."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, Flux2Vae(loader))

    def decode(self, settings: Flux3Settings, denoised: Denoised) -> Tensor:
        pixels = super().decode(settings, denoised)
        if settings.crop is None:
            return pixels
        left, top, right, bottom = settings.crop
        return pixels[:, top:bottom, left:right]

    def final_latents(self, settings: Flux3Settings, denoised: Denoised) -> Tensor:
        return F.pixel_unshuffle(denoised.latents, 2)


Flux3 = Stages(Flux3Encoder, Flux3Denoiser, Flux3Decoder)
Flux3Distilled = Stages(Flux3Encoder, Flux3DistilledDenoiser, Flux3Decoder)
