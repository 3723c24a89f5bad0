"""FLUX 3's prompt upsampler: a Qwen3.5 that turns a request, with its pictures and boxes, into a long caption."""

from typing import Any

import torch
import transformers
from diffusers.modular_pipelines.flux3.prompt_upsampler import prepare_references, upsample_prompt
from torch import Tensor, nn

from impasto.catalog.inputs import Picture
from impasto.errors import RequestError
from impasto.families.flux3.layout_boxes import LayoutBox
from impasto.families.flux3.settings import UPSAMPLER, UPSAMPLER_PROCESSOR
from impasto.models.loader import Loader
from impasto.models.qwen_vl import QwenVl


class Upsampler(nn.Module):
    """The model, as diffusers' `upsample_prompt` calls it. That holds the instructions that it was tuned on."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.stock = loader.text_encoder(
            transformers.Qwen3_5ForConditionalGeneration,
            UPSAMPLER,
            renamed={"lm_head.weight": "embed_tokens.weight"} if _is_tied(loader) else {},
            movable=["model.language_model.", "model.visual."],
            unneeded=[r"mtp\..+"],  # a head that guesses several tokens ahead
        )
        if (loader.checkpoint.path(UPSAMPLER) / "generation_config.json").is_file():
            self.stock.generation_config = loader.from_folder(transformers.GenerationConfig, UPSAMPLER)
        self.processor = loader.tokenizer(UPSAMPLER_PROCESSOR)
        self.device = loader.device
        self._world = loader.mesh.world

    def caption(self, prompt: str, pictures: tuple[Picture, ...], boxes: tuple[LayoutBox, ...], limit: int) -> str:
        """The caption, of at most `limit` tokens and then any boxes. It depends on the arguments alone."""
        images = prepare_references([picture.image for picture in pictures])
        rows = [box.model_dump() | {"desc": QwenVl.plain(box.desc)} for box in boxes]
        model: Any = self
        return upsample_prompt(model, self.processor, QwenVl.plain(prompt), images, rows, limit)

    def generate(self, input_ids: Tensor, **arguments: Any) -> Tensor:
        """The first rank's tokens, so that all ranks go on, or fail, alike."""
        ids = self.stock.generate(input_ids=input_ids, **arguments, synced_gpus=False, disable_compile=True)
        tokens = self._world.from_first(ids[0].tolist())
        if not self.processor.decode(tokens[input_ids.shape[1] :], skip_special_tokens=True).strip():
            raise RequestError(
                f"the {UPSAMPLER} wrote nothing for this prompt; reword it, or turn enable_prompt_rewrite off",
                param="prompt",
            )
        return torch.tensor([tokens])


def _is_tied(loader: Loader) -> bool:
    """Whether its vocabulary is its output layer too, and so is stored once."""
    return bool(loader.checkpoint.config(UPSAMPLER).get("tie_word_embeddings"))
