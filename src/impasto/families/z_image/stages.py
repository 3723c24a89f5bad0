"""Z-Image: image and text are each refined alone, and then run as one stream."""

from math import ceil
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from impasto.families.z_image.settings import FILL_TO, ZImageSettings
from impasto.models.encoders import language_model
from impasto.models.family import Branch, Condition, Denoiser, Encoded, Encoder, Stages, State
from impasto.models.joint import ImageDecoder
from impasto.models.loader import Loader
from impasto.models.lumina_blocks import Block, Layers, ScalesAndGates, from_patches, to_patches
from impasto.models.modulation import Modulation
from impasto.models.residuals import NO_RESIDUALS, Steer
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, initial_latents, size_shift
from impasto.models.tokens import Tokens
from impasto.models.vae import latent_channels
from impasto.parallel.attention import Attention
from impasto.parallel.group import Group, SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.request import Noise

PATCH = "2-1"  # the stock model's name for patches of 2 x 2 latents in one frame


def block_of(stock: Any, split: TensorSplit, attention: Attention | None) -> Block:
    mlp = stock.feed_forward
    norms = [stock.attention_norm1, stock.attention_norm2, stock.ffn_norm1, stock.ffn_norm2]
    layers = Layers(split, stock.attention, [mlp.w1, mlp.w3, mlp.w2], norms)
    return Block(layers, attention)


def filled(tokens: Tensor, filler: Tensor) -> Tensor:
    """The tokens, then the filler up to a multiple of `FILL_TO`."""
    return torch.cat([tokens, filler.expand(-len(tokens) % FILL_TO, -1)])


class CaptionRefiner(nn.Module):
    """The text's own blocks. They see neither the picture nor the time, so they run once and not in every step."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.embed = stock.cap_embedder
        self.filler = stock.cap_pad_token
        whole = TensorSplit(Group())
        self.blocks = nn.ModuleList(block_of(block, whole, None) for block in stock.context_refiner)

    def forward(self, features: Tensor, rope: Tensor) -> Tensor:
        tokens = Tokens.of([filled(self.embed(features), self.filler)], [rope], SequenceGroup())
        for block in self.blocks:
            tokens = block(tokens)
        return tokens.values


class Transformer(nn.Module):
    """Z-Image's transformer, without the caption's own blocks."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.embed_image = stock.all_x_embedder[PATCH]
        self.filler = stock.x_pad_token
        self.refiner = nn.ModuleList(block_of(block, loader.split, loader.attention) for block in stock.noise_refiner)
        self.blocks = nn.ModuleList(block_of(block, loader.split, loader.attention) for block in stock.layers)
        final = stock.all_final_layer[PATCH]
        self.final_norm = final.norm_final
        self.project = final.linear
        self.adapters = loader.attention.regions.adapters
        tables = [
            nn.Sequential(each.adaLN_modulation, ScalesAndGates()) for each in (*stock.noise_refiner, *stock.layers)
        ]
        self.modulation = Modulation(stock.t_embedder, nn.Identity(), [*tables, final.adaLN_modulation])
        self.steer: Steer | None = None  # a ControlNet

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        tables = self.modulation.tables([branch.modulation for branch in branches])
        embedded = [
            filled(self.adapters.for_row(row, self.embed_image, branch.tokens), self.filler)
            for row, branch in enumerate(branches)
        ]
        image = Tokens.of(embedded, [branch.condition.image_rope for branch in branches], group)
        unrefined = image
        for block in self.refiner:
            image = block(image, next(tables))
        text = Tokens.of_texts(branches, group)
        residuals = self.steer(branches, unrefined, image, text) if self.steer else NO_RESIDUALS
        both = image + text
        for index, block in enumerate(self.blocks):
            both = residuals.added_to(block(both, next(tables)), index)
        scale = 1 + next(tables)[image.rows]
        with self.adapters.over(image.owners):
            outputs = image.layout.gather(self.project(self.final_norm(both.values[: len(scale)]) * scale))
        return [output[: len(branch.tokens)] for output, branch in zip(outputs, branches, strict=True)]


class ZImageEncoder(Encoder[ZImageSettings]):
    """Qwen3, without its last layer."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = language_model(loader, depth=-1)  # the model reads what goes into its last layer

    def encode(self, settings: ZImageSettings) -> Encoded:
        limit = settings.max_sequence_length
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        ids = self.tokenize(self.user_turn(prompt, thinking=True), max_tokens)["input_ids"]
        return self.text_encoder(ids, use_cache=False).last_hidden_state[0]


class ZImageDenoiser(Denoiser[ZImageSettings]):
    """The denoiser, whose guidance may stop part of the way."""

    samples_canvas = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        kind = diffusers.ZImageTransformer2DModel
        self.channels = latent_channels(loader)
        loader.require("transformer", kind, in_channels=self.channels, all_patch_size=[2], all_f_patch_size=[1])
        stock = loader.diffusers_model("transformer", kind)
        self.config = stock.config
        self.refine_caption = loader.load_text_side(CaptionRefiner(stock))
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stock, loader))])

    def schedule(self, settings: ZImageSettings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        sigmas = torch.linspace(1.0, 1 / steps, steps).tolist()
        return Schedule(steps, sigmas, size_shift(self.scheduler.config, image_tokens))

    def prepare(self, settings: ZImageSettings, encoded: Encoded, noise: Noise) -> State[ZImageSettings]:
        rows = settings.height // self.token_side
        columns = settings.width // self.token_side
        latents = initial_latents(noise, (1, self.channels, 2 * rows, 2 * columns), torch.float32, self.device)
        conditions = [self._condition(features, rows, columns) for features in encoded.texts]
        return self.new_state(settings, noise, latents, conditions, rows * columns)

    def active_conditions(self, state: State[ZImageSettings]) -> list[Condition]:
        is_truncated = (1000 - state.timesteps[state.step]) / 1000 > state.settings.cfg_truncation
        return state.conditions[:1] if is_truncated else state.conditions

    def branches(self, state: State[ZImageSettings]) -> list[Branch]:
        return self.modulated(state, to_patches(state.latents).to(self.dtype))

    def network_time(self, timestep: Tensor) -> Tensor:
        return (1000 - timestep) / 1000 * self.config.t_scale  # runs from 0 upwards

    def velocity(self, state: State[ZImageSettings], predictions: list[Tensor]) -> Tensor:
        prediction = positive = predictions[0].float()
        if len(predictions) == 2:
            prediction = positive + state.settings.guidance_scale * (positive - predictions[1].float())
            if cap := state.settings.cfg_normalization:
                prediction = prediction * (cap * positive.norm() / prediction.norm()).clamp(max=1)
        return -from_patches(prediction, state.latents.shape)

    def _condition(self, features: Tensor, rows: int, columns: int) -> Condition:
        length = ceil(len(features) / FILL_TO) * FILL_TO
        text_rope = self._rope(grid(range(1, length + 1), range(1), range(1), device=self.device))
        # On the first axis the picture follows its caption. Its filling sits at the origin.
        positions = grid(range(length + 1, length + 2), range(rows), range(columns), device=self.device)
        image_rope = self._rope(filled(positions, positions.new_zeros(1, 3)))
        return Condition(self.refine_caption(features, text_rope), image_rope, text_rope)

    def _rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.config.axes_dims, self.config.rope_theta)


ZImage = Stages(ZImageEncoder, ZImageDenoiser, ImageDecoder)
