"""Wan 2.1 and 2.2: video tokens attend to each other, then to the text. Wan 2.2 changes network part of the way."""

from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor, nn

from impasto.catalog.checkpoint import INDEX
from impasto.catalog.families import WanSettings
from impasto.errors import RequestError
from impasto.models.family import Branch, Condition, Family, State, times_of
from impasto.models.layers import gelu_mlp, layer_norm, modulate
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table, rotate
from impasto.models.sampling import fresh_scheduler, initial_latents
from impasto.models.tokens import Tokens
from impasto.models.vae import VideoVae
from impasto.parallel.attention import cross_attention, self_attention
from impasto.parallel.group import SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.request import Noise

ROPE_THETA = 10_000


class Layers(nn.Module):
    """A block's weights. Its norms and residuals run in float32, and its query and key norms span all heads."""

    def __init__(self, stock: Any, split: TensorSplit) -> None:
        super().__init__()
        own, cross = stock.attn1, stock.attn2
        self.head_size = unit = own.inner_dim // own.heads
        self.eps = stock.norm1.eps
        self.qkv = split.columns(own.to_q, own.to_k, own.to_v, unit=unit)
        self.query_norm, self.key_norm = split.norm(own.norm_q, unit), split.norm(own.norm_k, unit)
        self.out = split.rows(own.to_out[0], unit)
        self.cross_norm = stock.norm2
        self.cross_query = nn.Sequential(split.columns(cross.to_q, unit=unit), split.norm(cross.norm_q, unit))
        self.cross_kv, self.cross_key_norm = (
            split.columns(cross.to_k, cross.to_v, unit=unit),
            split.norm(cross.norm_k, unit),
        )
        self.cross_out = split.rows(cross.to_out[0], unit)
        self.mlp = gelu_mlp(split, stock.ffn)

    def before_attention(self, tokens: Tensor, table: Tensor, rows: Tensor, rope: Tensor) -> Tensor:
        normed = modulate(layer_norm(tokens.float(), self.eps), table[rows, 0], table[rows, 1])
        query, key, value = self.qkv(normed.type_as(tokens)).chunk(3, dim=1)
        query, key = (rotate(self._heads(each), rope) for each in (self.query_norm(query), self.key_norm(key)))
        return torch.stack([query, key, self._heads(value)], dim=1)

    def between_attentions(
        self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = (tokens.float() + self.out(attended) * table[rows, 2]).type_as(tokens)
        return tokens, self._heads(self.cross_query(self.cross_norm(tokens.float()).type_as(tokens)))

    def text_keys_and_values(self, text: Tensor) -> Tensor:
        key, value = self.cross_kv(text).chunk(2, dim=1)
        return torch.stack([self._heads(self.cross_key_norm(key)), self._heads(value)], dim=1)

    def after_attention(self, tokens: Tensor, attended: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        tokens = tokens + self.cross_out(attended)
        normed = modulate(layer_norm(tokens.float(), self.eps), table[rows, 3], table[rows, 4])
        return (tokens.float() + self.mlp(normed.type_as(tokens)) * table[rows, 5]).type_as(tokens)

    def _heads(self, features: Tensor) -> Tensor:
        return features.unflatten(1, (-1, self.head_size))


class Block(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.layers = Layers(stock, loader.split)
        self.offsets = stock.scale_shift_table
        self.compiler = loader.compiler

    def forward(self, video: Tokens, text: Tensor, text_lengths: list[int], modulation: Tensor) -> Tokens:
        run, layers, table = self.compiler.run, self.layers, self.offsets + modulation
        inputs = run(Layers.before_attention, layers, video.values, table, video.rows, video.rope)
        (attended,) = self_attention((inputs, video.layout))
        tokens, query = run(Layers.between_attentions, layers, video.values, attended, table, video.rows)
        attended = cross_attention(
            query, video.layout, run(Layers.text_keys_and_values, layers, text).split(text_lengths)
        )
        return video.holding(run(Layers.after_attention, layers, tokens, attended, table, video.rows))


class Denoiser(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        embedder, split = stock.condition_embedder, loader.split
        self.time_features = embedder.timesteps_proj
        self.embed_time, self.modulation = split.gathered(embedder.time_embedder), split.gathered(embedder.time_proj)
        self.embed_video = stock.patch_embedding
        self.blocks = nn.ModuleList(Block(block, loader) for block in stock.blocks)
        self.final_offsets, self.final_norm, self.project = stock.scale_shift_table, stock.norm_out, stock.proj_out

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        video = Tokens.of_images(branches, group)
        video = video.holding(F.linear(video.values, self.embed_video.weight.flatten(1), self.embed_video.bias))
        time = self.embed_time(self.time_features(times_of(branches))).type_as(video.values)
        modulation = self.modulation(F.silu(time)).unflatten(1, (6, -1)).float()
        texts = [branch.condition.text for branch in branches]
        text, text_lengths = torch.cat(texts), [len(each) for each in texts]
        for block in self.blocks:
            video = block(video, text, text_lengths, modulation)
        shift, scale = (self.final_offsets + time[:, None])[video.rows].unbind(1)
        normed = modulate(self.final_norm(video.values.float()), shift, scale)
        return video.layout.gather(self.project(normed.type_as(video.values)))


class Wan(Family[WanSettings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        names = [name for name in ("transformer", "transformer_2") if name in loader.checkpoint.components()]
        stocks = [loader.diffusers_model(name, diffusers.WanTransformer3DModel) for name in names]
        self.boundary_ratio = loader.checkpoint.read(INDEX).get("boundary_ratio")
        self.rope_widths = stocks[0].rope.t_dim, stocks[0].rope.h_dim, stocks[0].rope.w_dim
        encoder = loader.text_encoder(_text_encoder, renamed={"embed_tokens.weight": "shared.weight"})
        self.text_encoder = loader.load_text_side(encoder)
        self.embed_text = loader.load_text_side(nn.ModuleList(each.condition_embedder.text_embedder for each in stocks))
        self.denoisers = nn.ModuleList(loader.load_denoiser(Denoiser(stock, loader)) for stock in stocks)
        self.vae = VideoVae(loader)

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """(networks, max_tokens, width). The model attends to the zeros after the prompt."""
        features = self.text_encoder(self.token_ids(prompt_clean(prompt), max_tokens)).last_hidden_state[0]
        filled = F.pad(features, (0, 0, 0, max_tokens - len(features)))
        return torch.stack([embed(filled) for embed in self.embed_text])

    def prepare(self, settings: WanSettings, noise: Noise) -> State[WanSettings]:
        for name in ("guidance_scale_2", "boundary_ratio"):
            if getattr(settings, name) is not None and len(self.denoisers) == 1:
                raise RequestError(f"{name} needs a checkpoint with two transformers, such as Wan2.2-T2V-A14B")
        frames, height, width = (
            settings.latent_frames,
            settings.height // self.token_side,
            settings.width // self.token_side,
        )
        latents = initial_latents(
            noise, (1, self.vae.channels, frames, 2 * height, 2 * width), torch.float32, self.device
        )
        positions = grid(range(frames), range(height), range(width), device=self.device)
        rope = rope_table(positions, self.rope_widths, ROPE_THETA)
        conditions = [Condition(self.embed(prompt, settings.max_sequence_length), rope) for prompt in settings.prompts]
        shift_name = "flow_shift" if "flow_shift" in self.scheduler.config else "shift"
        scheduler = fresh_scheduler(self.scheduler, **{shift_name: settings.flow_shift})
        scheduler.set_timesteps(settings.num_inference_steps)
        return self.new_state(settings, latents, conditions, scheduler)

    def branches(self, state: State[WanSettings]) -> list[Branch]:
        patches = F.pixel_unshuffle(state.latents[0].transpose(0, 1), 2)  # (frame, channel * 2 * 2, row, column)
        tokens, network = patches.movedim(1, -1).flatten(0, 2).to(self.dtype), self._network(state)
        conditions = [replace(condition, text=condition.text[network]) for condition in state.conditions]
        return [Branch(tokens, state.timestep, condition, network) for condition in conditions]

    def advance(self, state: State[WanSettings], predictions: list[Tensor]) -> None:
        prediction, settings = predictions[0], state.settings
        if settings.guided:
            second = self._network(state) == 1 and settings.guidance_scale_2 is not None
            scale = settings.guidance_scale_2 if second else settings.guidance_scale
            prediction = predictions[1] + (prediction - predictions[1]) * (scale or 0.0)
        _, channels, frames, height, width = state.latents.shape
        patches = prediction.reshape(frames, height // 2, width // 2, 2, 2, channels)
        state.take_step(patches.permute(5, 0, 1, 3, 2, 4).reshape(state.latents.shape))

    def decode(self, state: State[WanSettings]) -> Tensor:
        return self.vae.decode(state.latents)[0]

    def _network(self, state: State[WanSettings]) -> int:
        """The first at high noise, and the second below the boundary."""
        ratio = self.boundary_ratio if state.settings.boundary_ratio is None else state.settings.boundary_ratio
        boundary = (ratio or 0) * state.scheduler.config.num_train_timesteps
        return int(state.timesteps[state.step] < boundary and len(self.denoisers) > 1)


def _text_encoder(config: Any) -> nn.Module:
    return transformers.UMT5EncoderModel(config).encoder
