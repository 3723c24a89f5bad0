"""Qwen-Image 2.1: one sequence of text, input pictures and the output, with a token for each latent."""

from dataclasses import dataclass
from itertools import groupby
from typing import cast

import diffusers
import torch
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.families.qwen_image21.blocks import Prompt, Transformer
from impasto.families.qwen_image21.prefix import Positions, Span
from impasto.families.qwen_image21.settings import QwenImage21Settings
from impasto.models.config_keys import OneOf
from impasto.models.family import (
    Branch,
    Condition,
    Decoder,
    Denoised,
    Denoiser,
    Encoded,
    Encoder,
    Preparation,
    Stages,
    State,
    guide,
)
from impasto.models.loader import Loader
from impasto.models.modulation import StepModulation
from impasto.models.qwen3_vl import Qwen3Vl
from impasto.models.qwen_vl import PICTURE
from impasto.models.sampling import Schedule, even_sigmas, initial_latents, size_shift
from impasto.models.vae import RgbaVae, latent_channels
from impasto.request import Noise

_SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"  # encoded, then dropped
_USER_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def _as_tokens(latents: Tensor) -> Tensor:
    """(1, channels, height, width) as (1, tokens, channels)."""
    return latents.flatten(2).transpose(1, 2).contiguous()


@dataclass(frozen=True)
class InterleavedEncoded(Encoded):
    """Prompts in which the input pictures stand. `texts` lack the pictures' features, which latents replace."""

    runs: tuple[tuple[int, ...], ...] = ()  # for each prompt, its tokens before each picture, and after the last


@dataclass(frozen=True)
class PrefixCondition(Condition):
    """A condition whose `text` is the prefix's keys and values: (blocks, tokens, 2, heads, head size)."""

    @property
    def token_count(self) -> int:
        return len(self.image_rope)

    @property
    def prefix_tokens(self) -> int:
        return self.text.shape[1]


class QwenImage21Encoder(Encoder[QwenImage21Settings]):
    """Qwen3-VL, which reads the prompt and sees the pictures, and the VAE's encoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.processor = loader.tokenizer("processor")
        self.tokenizer = self.processor.tokenizer
        self.text_encoder = Qwen3Vl(loader, sees=True, normalises=False)
        self.vae = RgbaVae(loader)
        self.system_tokens = len(self.tokenizer(_SYSTEM_TURN).input_ids)

    def encode(self, settings: QwenImage21Settings) -> InterleavedEncoded:
        limit = settings.max_sequence_length
        inputs = settings.inputs
        prompts = [self.cached(self.encode_prompt, prompt, limit, inputs.vision_inputs) for prompt in settings.prompts]
        return InterleavedEncoded(
            texts=tuple(text for text, _ in prompts),
            runs=tuple(runs for _, runs in prompts),
            references=tuple(self.cached(self.distribution_of, picture)[0] for picture in inputs.references),
        )

    def encode_prompt(
        self, prompt: str, max_tokens: int, pictures: tuple[Picture, ...]
    ) -> tuple[Tensor, tuple[int, ...]]:
        """The text's features, and the lengths of its runs between the pictures."""
        if len(ids := self.tokenizer(prompt).input_ids) > max_tokens:
            prompt = self.tokenizer.decode(ids[:max_tokens])
        marks = " ".join(f"<image{number}>{PICTURE}" for number in range(1, len(pictures) + 1))
        text = _SYSTEM_TURN + _USER_TURN.format(marks + self.text_encoder.plain(prompt or " "))
        inputs = self.processor(text=[text], images=[each.image for each in pictures] or None, return_tensors="pt")
        is_text = (inputs["input_ids"][0, self.system_tokens :] != self.processor.image_token_id).tolist()
        groups = [(kind, len(list(members))) for kind, members in groupby(is_text)]
        parts = self.text_encoder(inputs)[self.system_tokens :, 0].split([length for _, length in groups])
        runs = [part for part, (kind, _) in zip(parts, groups, strict=True) if kind]
        return torch.cat(runs), tuple(map(len, runs))


class QwenImage21Denoiser(Denoiser[QwenImage21Settings]):
    """The transformer. It reads each prompt with its pictures as it prepares a job, on all the replica's ranks."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.channels = latent_channels(loader, diffusers.AutoencoderKLQwenImage21)
        self.readers = loader.mesh.wide_sequence
        kind = diffusers.QwenImage21Transformer2DModel
        loader.require("transformer", kind, in_channels=self.channels, out_channels=OneOf(self.channels, None))
        loader.require("transformer", kind, patch_size=1, causal_condition=True)
        stock = loader.diffusers_model("transformer", kind)
        self.rope_widths = stock.config.axes_dims_rope
        self.embed_text = loader.load_text_side(stock.txt_in)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(loader, stock))])

    def schedule(self, settings: QwenImage21Settings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        return Schedule(steps, even_sigmas(steps), size_shift(self.scheduler.config, image_tokens))

    def preparation(
        self, settings: QwenImage21Settings, encoded: Encoded, noise: Noise
    ) -> Preparation[QwenImage21Settings]:
        """Leaves the adapters to `prepare`, whose blocks take them as in a step, and so stay compiled."""
        yield from ()
        self.adapters.admit(settings.loras)
        state = self.prepare(settings, encoded, noise)
        self.start_from_canvas(state, encoded)
        return state

    def prepare(self, settings: QwenImage21Settings, encoded: Encoded, noise: Noise) -> State[QwenImage21Settings]:
        assert isinstance(encoded, InterleavedEncoded)
        rows, columns = self._grid(settings)
        latents = initial_latents(noise, (1, self.channels, rows, columns), self.dtype, self.device, _as_tokens)
        state = self.new_state(settings, noise, latents, [], rows * columns)
        transformer = cast(Transformer, self.networks[0])
        with self.adapters.applied(settings.loras):
            at_time_zero = StepModulation(transformer.modulation(latents.new_empty(0), None)[-1], None)
            texts = [self.embed_text(text) for text in encoded.texts]
        for text, runs in zip(texts, encoded.runs, strict=True):
            positions = Positions(self.rope_widths, self.device)
            spans = self._spans(text.split(runs), encoded.references, positions)
            with self.mixer.applied(transformer, [settings.loras]):
                keys_and_values = transformer(Prompt(spans, at_time_zero), self.readers)
            state.conditions.append(PrefixCondition(keys_and_values, positions.picture(rows, columns)))
        return state

    def branches(self, state: State[QwenImage21Settings]) -> list[Branch]:
        return self.modulated(state, state.latents[0])

    def network_time(self, timestep: Tensor) -> Tensor:
        return timestep.to(self.dtype) / 1000

    def velocity(self, state: State[QwenImage21Settings], predictions: list[Tensor]) -> Tensor:
        if len(predictions) == 1:
            return predictions[0][None]
        return guide(predictions[0], predictions[1], state.settings.true_cfg_scale)[None]

    def denoised(self, state: State[QwenImage21Settings]) -> Denoised:
        return Denoised(state.latents.transpose(1, 2).unflatten(2, self._grid(state.settings)))

    def packed(self, latents: Tensor) -> Tensor:
        return _as_tokens(latents)

    def _grid(self, settings: QwenImage21Settings) -> tuple[int, int]:
        return settings.height // self.token_side, settings.width // self.token_side

    def _spans(self, texts: tuple[Tensor, ...], pictures: tuple[Tensor, ...], positions: Positions) -> list[Span]:
        """Text, and then each picture with the text after it."""
        spans = [Span(texts[0], positions.text(len(texts[0])), is_picture=False)]
        for latents, text in zip(pictures, texts[1:], strict=True):
            spans.append(Span(_as_tokens(latents)[0], positions.picture(*latents.shape[2:]), is_picture=True))
            spans.append(Span(text, positions.text(len(text)), is_picture=False))
        return spans


class QwenImage21Decoder(Decoder[QwenImage21Settings]):
    """The VAE's decoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, RgbaVae(loader))

    def decode(self, settings: QwenImage21Settings, denoised: Denoised) -> Tensor:
        return self.vae.decode(denoised.latents.unsqueeze(2))[0, :, 0]

    def final_latents(self, settings: QwenImage21Settings, denoised: Denoised) -> Tensor:
        return _as_tokens(denoised.latents)


QwenImage21 = Stages(QwenImage21Encoder, QwenImage21Denoiser, QwenImage21Decoder)
