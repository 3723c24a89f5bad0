"""OmniGen2: Lumina 2 with reference pictures. Text, noise and each reference are refined alone, then run as one."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.catalog.settings import Settings
from impasto.families.omnigen2.settings import OmniGen2Settings
from impasto.models.config_keys import OneOf
from impasto.models.encoders import language_model
from impasto.models.family import (
    Branch,
    Condition,
    Denoised,
    Denoiser,
    Encoded,
    Encoder,
    Stages,
    State,
    guide,
)
from impasto.models.joint import ImageDecoder
from impasto.models.loader import Loader
from impasto.models.lumina_blocks import Block, Layers, ScalesAndGates, from_patches, to_patches
from impasto.models.modulation import Modulation, TimeEmbedding
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, even_sigmas, initial_latents, pixels_of
from impasto.models.tokens import Tokens
from impasto.models.vae import ImageVae, latent_channels
from impasto.parallel.attention import Attention
from impasto.parallel.group import Group, SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.request import Noise
from impasto.tensors import constant

_SYSTEM_LINE = "You are a helpful assistant that generates high-quality images based on user instructions."


@dataclass(frozen=True)
class OmniGen2Condition(Condition):
    """A condition with its own reference pictures, which one branch of the guidance lacks."""

    references: tuple[tuple[Tensor, Tensor], ...] = ()  # each one's patches and positions

    @property
    def token_count(self) -> int:
        return super().token_count + sum(len(patches) for patches, _ in self.references)


def stored_network(config: dict[str, Any]) -> Any:
    """Lumina 2's weights under Lumina 2's names, and a few more."""
    kind = diffusers.Lumina2Transformer2DModel
    sizes = {key: config[key] for key in config.keys() & inspect.signature(kind).parameters}
    network = kind(**sizes | dict(cap_feat_dim=config["text_feat_dim"]))
    another = kind(**sizes | dict(num_layers=0))
    network.ref_image_patch_embedder = another.x_embedder
    network.ref_image_refiner = another.noise_refiner
    network.image_index_embedding = nn.Parameter(torch.zeros(5, config["hidden_size"]))
    return network


def _blocks(stocks: Any, split: TensorSplit, attention: Attention | None) -> nn.ModuleList:
    blocks = nn.ModuleList()
    for stock in stocks:
        mlp = stock.feed_forward
        norms = [stock.norm1.norm if stock.modulation else stock.norm1, stock.norm2, stock.ffn_norm1, stock.ffn_norm2]
        layers = Layers(split, stock.attn, [mlp.linear_1, mlp.linear_3, mlp.linear_2], norms)
        blocks.append(Block(layers, attention))
    return blocks


class Transformer(nn.Module):
    """OmniGen2's transformer, over a batch of packed rows."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.embed_image = stock.x_embedder
        self.embed_reference = stock.ref_image_patch_embedder
        self.reference_marks = stock.image_index_embedding
        self.refiner = _blocks(stock.noise_refiner, loader.split, loader.attention)
        self.reference_refiner = _blocks(stock.ref_image_refiner, loader.split, loader.attention)
        self.blocks = _blocks(stock.layers, loader.split, loader.attention)
        timing = stock.time_caption_embed
        embed_time = TimeEmbedding(timing.time_proj, timing.timestep_embedder, loader.dtype)
        timed = (*stock.noise_refiner, *stock.ref_image_refiner, *stock.layers)
        tables = [nn.Sequential(block.norm1.linear, ScalesAndGates()) for block in timed]
        self.modulation = Modulation(embed_time, nn.SiLU(), [*tables, stock.norm_out.linear_1])
        self.final_norm = stock.norm_out.norm
        self.project = stock.norm_out.linear_2
        self.adapters = loader.attention.regions.adapters

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        image = Tokens.of_images(branches, group)
        with self.adapters.over(image.owners):
            image = image.holding(self.embed_image(image.values))
        tables = self.modulation.tables([branch.modulation for branch in branches])
        for block in self.refiner:
            image = block(image, next(tables))
        tokens = image + Tokens.of_texts(branches, group) + self._references(branches, tables, group)
        for block in self.blocks:
            tokens = block(tokens, next(tables))
        scale = 1 + next(tables)[image.rows]
        with self.adapters.over(image.owners):
            return image.layout.gather(self.project(self.final_norm(tokens.values[: len(scale)]) * scale))

    def _references(self, branches: list[Branch], tables: Iterator[Tensor], group: SequenceGroup) -> Tokens:
        """The tokens of every row's references, each refined alone."""
        found = [
            (row, self.adapters.for_row(row, self.embed_reference, patches) + self.reference_marks[index], rope)
            for row, branch in enumerate(branches)
            for index, (patches, rope) in enumerate(getattr(branch.condition, "references", ()))
        ]
        if not found:  # under HSDP every rank must run every block, so there is one reference of no tokens
            found = [(0, branches[0].condition.text[:0], branches[0].condition.image_rope[:0])]
        owners, values, ropes = zip(*found, strict=True)
        tokens = Tokens.of(list(values), list(ropes), group)
        tokens = replace(tokens, rows=constant(owners, tokens.rows.device)[tokens.rows])
        tokens = replace(tokens, layout=replace(tokens.layout, batch_rows=owners))
        for block in self.reference_refiner:
            tokens = block(tokens, next(tables))
        return replace(tokens, layout=replace(tokens.layout, rows=owners))


class OmniGen2Encoder(Encoder[OmniGen2Settings]):
    """Qwen2.5-VL's language model, and the VAE's encoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        # The rest of the processor is never used, and transformers may have renamed its classes.
        self.tokenizer = loader.from_folder(transformers.AutoTokenizer, "processor")
        self.text_encoder = language_model(loader, component="mllm")
        self.vae = ImageVae(loader)

    def encode(self, settings: OmniGen2Settings) -> Encoded:
        limit = settings.max_sequence_length
        texts = tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts)
        return Encoded(texts, references=self.cached(self.encode_pictures, settings.inputs.references))

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        turns = [{"role": "system", "content": _SYSTEM_LINE}, {"role": "user", "content": prompt}]
        ids = self.tokenize(self.tokenizer.apply_chat_template(turns, tokenize=False), max_tokens)["input_ids"]
        return self.text_encoder(ids, use_cache=False).last_hidden_state[0]

    def encode_pictures(self, pictures: tuple[Picture, ...]) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(0)  # upstream samples these from no seed
        return tuple(self.vae.latents_of(pixels_of(each.image, self.device), generator) for each in pictures)


class OmniGen2Denoiser(Denoiser[OmniGen2Settings]):
    """The denoiser, with one guidance scale for the prompt and one for the pictures."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.channels = channels = latent_channels(loader)
        loader.require("transformer", patch_size=2, in_channels=channels, out_channels=OneOf(channels, None))
        loader.require("scheduler", _class_name="FlowMatchEulerDiscreteScheduler")
        self.config = loader.checkpoint.config("transformer")
        self.shifts_by_size = loader.checkpoint.config("scheduler").get("dynamic_time_shift", True)
        stock = loader.model("transformer", lambda: stored_network(self.config))
        self.embed_text = loader.load_text_side(stock.time_caption_embed.caption_embedder)
        refiner = _blocks(stock.context_refiner, TensorSplit(Group()), None)
        self.text_refiner = loader.load_text_side(refiner)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stock, loader))])

    def schedule(self, settings: OmniGen2Settings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        sigmas = even_sigmas(steps)
        if self.shifts_by_size and settings.flow_shift is None:  # here, since upstream shifts no levels that are given
            shift = sqrt(4 * image_tokens) / 40
            sigmas = shift * sigmas / (1 - sigmas + shift * sigmas)
        return Schedule(steps, sigmas, shift=1.0)

    def prepare(self, settings: OmniGen2Settings, encoded: Encoded, noise: Noise) -> State[OmniGen2Settings]:
        columns, rows = (side // self.token_side for side in settings.drawn_size)
        latents = initial_latents(noise, (1, self.channels, 2 * rows, 2 * columns), self.dtype, self.device)
        positive, *negative = map(self._refined, encoded.texts)
        conditions = [self._condition(positive, encoded.references, latents)]
        conditions += [self._condition(text, (), latents) for text in negative]
        if settings.guides_by_pictures:
            conditions.append(self._condition(negative[0], encoded.references, latents))
        return self.new_state(settings, noise, latents, conditions, rows * columns)

    def active_conditions(self, state: State[OmniGen2Settings]) -> list[Condition]:
        start, stop = state.settings.cfg_range
        progress = (state.steps_left_out + state.step) / (state.steps_left_out + len(state.timesteps))
        is_guided = start <= progress <= stop
        return state.conditions if is_guided else state.conditions[:1]

    def branches(self, state: State[OmniGen2Settings]) -> list[Branch]:
        return self.modulated(state, to_patches(state.latents))

    def network_time(self, timestep: Tensor) -> Tensor:
        time = 1 - timestep / self.scheduler.config.num_train_timesteps  # from noise at 0 to the picture at 1
        return time.to(self.dtype).float() * self.config.get("timestep_scale", 1.0)

    def velocity(self, state: State[OmniGen2Settings], predictions: list[Tensor]) -> Tensor:
        settings = state.settings
        prediction, *others = predictions
        if len(others) == 1:
            prediction = guide(prediction, others[0], settings.guidance_scale)
        elif others:
            bare, unprompted = others
            by_pictures = guide(unprompted, bare, settings.image_guidance_scale)
            prediction = by_pictures + settings.guidance_scale * (prediction - unprompted)
        return -from_patches(prediction, state.latents.shape)

    def _refined(self, features: Tensor) -> Tensor:
        tokens = Tokens.of([self.embed_text(features)], [self._text_rope(len(features))], SequenceGroup())
        for block in self.text_refiner:
            tokens = block(tokens)
        return tokens.values

    def _condition(self, text: Tensor, references: tuple[Tensor, ...], latents: Tensor) -> Condition:
        ropes = []
        offset = len(text)  # on the first axis each picture follows the one before it, by that one's longer side
        for picture in (*references, latents):
            height, width = (side // 2 for side in picture.shape[2:])
            ropes.append(self._rope(grid(range(offset, offset + 1), range(height), range(width), device=self.device)))
            offset += max(height, width)
        placed = tuple(zip(map(to_patches, references), ropes, strict=False))
        return OmniGen2Condition(text, ropes[-1], self._text_rope(len(text)), references=placed)

    def _text_rope(self, length: int) -> Tensor:
        return self._rope(torch.arange(length, device=self.device)[:, None].expand(-1, 3))

    def _rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.config["axes_dim_rope"])


class OmniGen2Decoder(ImageDecoder):
    """A decoder that resizes what was drawn to the size that was asked for."""

    def decode(self, settings: Settings, denoised: Denoised) -> Tensor:
        return F.interpolate(self.vae.decode(denoised.latents), (settings.height, settings.width), mode="bilinear")[0]


OmniGen2 = Stages(OmniGen2Encoder, OmniGen2Denoiser, OmniGen2Decoder)
