"""Qwen-Image's variants that take pictures: Edit, Edit-2509 and Layered."""

from typing import Any

import diffusers
import torch
from torch import Tensor

from impasto.catalog.image_settings import QwenEditSettings, QwenLayeredSettings
from impasto.catalog.inputs import Picture
from impasto.models.family import State, guide
from impasto.models.joint import Grid
from impasto.models.loader import Loader
from impasto.models.qwen_image import QwenImage
from impasto.models.qwen_vl import PICTURE
from impasto.models.sampling import even_sigmas, flow_scheduler
from impasto.request import Noise


class QwenEdit(QwenImage[QwenEditSettings]):
    sees = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.templates = loader.pipeline_constants(diffusers.QwenImageEditPlusPipeline)

    def texts(self, settings: QwenEditSettings) -> list[Tensor]:
        limit, glimpses = settings.max_sequence_length, settings.inputs.glimpses
        return [self.cached(self.encode_instruction, prompt, limit, glimpses) for prompt in settings.prompts]

    def encode_instruction(self, prompt: str, max_tokens: int, pictures: tuple[Picture, ...]) -> Tensor:
        if len(ids := self.tokenizer(prompt).input_ids) > max_tokens:  # stock has no limit, and runs out of memory
            prompt = self.tokenizer.decode(ids[:max_tokens])
        text = self.templates.prompt_template_encode.format(self.show(len(pictures)) + self.text_encoder.plain(prompt))
        features = self.text_encoder(self.text_encoder.inputs(text, pictures))
        return self.embed_text(features[self.templates.prompt_template_encode_start_idx :])

    def show(self, count: int) -> str:
        return PICTURE


class QwenEditPlus(QwenEdit):
    def show(self, count: int) -> str:
        return "".join(f"Picture {number}: {PICTURE}" for number in range(1, count + 1))


class QwenLayered(QwenImage[QwenLayeredSettings]):
    """Its frames are the whole picture and then its layers, all RGBA. With no prompt, it writes a caption."""

    sees = writes = has_layers = True

    def __init__(self, loader: Loader) -> None:
        loader.require("transformer", zero_cond_t=False)  # stock would take all the layers for clean
        super().__init__(loader)
        self.templates = loader.pipeline_constants(diffusers.QwenImageLayeredPipeline)

    def prepare(self, settings: QwenLayeredSettings, noise: Noise) -> State[QwenLayeredSettings]:
        if settings.prompt not in ("", " "):
            return super().prepare(settings, noise)
        question = getattr(self.templates, f"image_caption_prompt_{'en' if settings.use_en_prompt else 'cn'}")
        caption = self.cached(self.text_encoder.write, question, settings.inputs.glimpses).strip()
        state = super().prepare(settings.model_copy(update={"prompt": caption}), noise)
        state.revised_prompt = caption
        return state

    def frames(self, settings: QwenLayeredSettings, grids: list[Grid]) -> list[range]:
        return [range(settings.latent_frames), range(-1, 0)]

    def schedule(self, settings: QwenLayeredSettings, image_tokens: int) -> Any:
        return flow_scheduler(self.scheduler, even_sigmas(settings), image_tokens, mu=(image_tokens / 256) ** 0.5)

    def combine(self, settings: QwenLayeredSettings, *predictions: Tensor) -> Tensor:
        if settings.cfg_normalize:
            return super().combine(settings, *predictions)
        return guide(predictions[0], predictions[1], settings.true_cfg_scale)

    def decode(self, state: State[QwenLayeredSettings]) -> Tensor:
        return torch.cat([self.vae.decode(layer[None, :, None])[0] for layer in self.unpacked(state)[1:]], dim=1)
