"""Krea 2: several of Qwen3-VL's layers are fused into the text's tokens, and the VAE is Qwen-Image's."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from impasto.catalog.checkpoint import INDEX
from impasto.errors import CheckpointError
from impasto.families.krea2.blocks import Transformer
from impasto.families.krea2.settings import Krea2Settings, is_turbo
from impasto.families.qwen_image.stages import TEMPLATE, TEMPLATE_TOKENS, QwenDecoder
from impasto.models.config_keys import require, with_defaults
from impasto.models.family import Branch, Condition, Encoded, Encoder, Stages, State
from impasto.models.joint import Grid, JointDenoiser
from impasto.models.loader import Loader
from impasto.models.qwen3_vl import Qwen3Vl
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule, even_sigmas, size_shift
from impasto.models.vae import FrameVae

_PREFIX, _SUFFIX = TEMPLATE.split("{}")
_SUFFIX_TOKENS = 5
_TEXT_LAYERS = range(2, 36, 3)  # where the index names none
_TURBO_MU = 1.15  # which it was distilled with, at every size
_UNNEEDED = (r"last\.(up|down)\.weight",)  # in some single files; neither the authors' code nor diffusers has them


def _text_layers(loader: Loader) -> list[int]:
    """The text encoder's hidden states that the transformer reads."""
    checkpoint = loader.checkpoint
    layers = checkpoint.read(INDEX).get("text_encoder_select_layers") or list(_TEXT_LAYERS)
    count = with_defaults(checkpoint.config("transformer"), diffusers.Krea2Transformer2DModel)["num_text_layers"]
    if not (isinstance(layers, list) and len(layers) == count and all(type(n) is int and n >= 0 for n in layers)):
        raise CheckpointError(
            f"text_encoder_select_layers in {checkpoint.index_file} must number {count} layers, which is the"
            f" transformer's num_text_layers (got {layers!r:.80})"
        )
    return layers


class Krea2Encoder(Encoder[Krea2Settings]):
    """Qwen3-VL, up to the last layer that is read, and the VAE's encoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.layers = _text_layers(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = Qwen3Vl(loader, depth=max(self.layers))
        if self.text_encoder.depth < max(self.layers):
            raise CheckpointError(
                f"the text_encoder has {self.text_encoder.depth} layers, and this model reads layer"
                f" {max(self.layers)} (text_encoder_select_layers)"
            )
        self.vae = FrameVae(loader)

    def encode(self, settings: Krea2Settings) -> Encoded:
        limit = settings.max_sequence_length
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        """(tokens, layers x width). Stock pads before the suffix; that is masked and takes no position, so it goes."""
        length = TEMPLATE_TOKENS + max_tokens - _SUFFIX_TOKENS
        start = self.tokenizer(_PREFIX + prompt, max_length=length, truncation=True, padding="max_length")
        end = self.tokenizer(_SUFFIX)
        is_real = start.attention_mask + end.attention_mask
        ids = [token for token, real in zip(start.input_ids + end.input_ids, is_real, strict=True) if real]
        states = self.text_encoder(dict(input_ids=torch.tensor([ids])), self.layers)
        return states[sum(is_real[:TEMPLATE_TOKENS]) :].flatten(1)


class TextFusion(nn.Module):
    """The text's own blocks. They see neither the picture nor the time, so they run once and not in every step."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer_count = stock.config.num_text_layers
        self.fuse = stock.text_fusion
        self.project = stock.txt_in

    def forward(self, features: Tensor) -> Tensor:
        return self.project(self.fuse(features.unflatten(1, (self.layer_count, -1))[None]))[0]


class Krea2Denoiser(JointDenoiser[Krea2Settings]):
    """Krea 2's transformer. Its guidance starts from the positive prediction."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKLQwenImage)
        kind = diffusers.Krea2Transformer2DModel
        require(loader.checkpoint.index_file, {"patch_size": 2} | loader.checkpoint.read(INDEX), patch_size=2)
        loader.require("transformer", kind, in_channels=4 * self.channels)
        loader.require("vae", diffusers.AutoencoderKLQwenImage, input_channels=3)
        stock = loader.diffusers_model("transformer", kind, unneeded=_UNNEEDED)
        self.config = stock.config
        self.is_turbo = is_turbo(loader.checkpoint)
        self.embed_text = loader.load_text_side(TextFusion(stock))
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(loader, stock))])

    def schedule(self, settings: Krea2Settings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        mu = _TURBO_MU if self.is_turbo else size_shift(self.scheduler.config, image_tokens, max_image_seq_len=6400)
        return Schedule(steps, even_sigmas(steps), mu)

    def conditions(self, settings: Krea2Settings, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        image_rope = self._rope(grid(range(1), *map(range, grids[0]), device=self.device))
        return [
            Condition(self.embed_text(text), image_rope, self._rope(torch.zeros(len(text), 3, device=self.device)))
            for text in encoded.texts
        ]

    def branches(self, state: State[Krea2Settings]) -> list[Branch]:
        time = self.network_time(state.timestep)
        return [Branch(state.latents[0], time, condition) for condition in state.conditions]

    def network_time(self, timestep: Tensor) -> Tensor:
        """Stock scales it down in the model's dtype, which rounds it, and up again in float32."""
        return (timestep / self.scheduler.config.num_train_timesteps).to(self.dtype).float() * 1000

    def combine(self, settings: Krea2Settings, *predictions: Tensor) -> Tensor:
        positive, negative = predictions
        return positive + settings.guidance_scale * (positive - negative)

    def _rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.config.axes_dims_rope, self.config.rope_theta)


Krea2 = Stages(Krea2Encoder, Krea2Denoiser, QwenDecoder)
