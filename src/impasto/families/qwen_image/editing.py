"""Qwen-Image's variants that take pictures: Edit, Edit-2509 and Layered."""

from dataclasses import replace

import diffusers
import torch
from PIL import Image
from torch import Tensor

from impasto.catalog.inputs import Picture
from impasto.families.qwen_image.settings import QwenEditSettings, QwenLayeredSettings, QwenSettings
from impasto.families.qwen_image.stages import QwenDecoder, QwenDenoiser, QwenEncoder
from impasto.models.family import Denoised, Encoded, Stages, State, guide
from impasto.models.joint import Grid
from impasto.models.loader import Loader
from impasto.models.qwen_vl import PICTURE
from impasto.models.sampling import Schedule
from impasto.request import Noise


class QwenEditEncoder(QwenEncoder[QwenEditSettings]):
    """An encoder that sees the input picture along with the prompt."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, sees=True)
        self.templates = loader.pipeline_constants(diffusers.QwenImageEditPlusPipeline)

    def encode_prompts(self, settings: QwenEditSettings) -> Encoded:
        limit = settings.max_sequence_length
        pictures = settings.inputs.vision_inputs
        return Encoded(tuple(self.cached(self.encode_instruction, each, limit, pictures) for each in settings.prompts))

    def encode_instruction(self, prompt: str, max_tokens: int, pictures: tuple[Picture, ...]) -> Tensor:
        if len(ids := self.tokenizer(prompt).input_ids) > max_tokens:  # stock has no limit, and runs out of memory
            prompt = self.tokenizer.decode(ids[:max_tokens])
        instruction = self.picture_marks(len(pictures)) + self.text_encoder.plain(prompt)
        text = self.templates.prompt_template_encode.format(instruction)
        features = self.text_encoder(self.text_encoder.inputs(text, pictures))
        return features[self.templates.prompt_template_encode_start_idx :]

    def picture_marks(self, count: int) -> str:
        """The text that stands for the pictures, before the prompt."""
        return PICTURE


class QwenEditPlusEncoder(QwenEditEncoder):
    """The same for several pictures, which it numbers."""

    def picture_marks(self, count: int) -> str:
        return "".join(f"Picture {number}: {PICTURE}" for number in range(1, count + 1))


class QwenLayeredEncoder(QwenEncoder[QwenLayeredSettings]):
    """An encoder that writes a caption of the picture where there is no prompt."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, sees=True, writes=True)
        self.templates = loader.pipeline_constants(diffusers.QwenImageLayeredPipeline)

    def encode(self, settings: QwenLayeredSettings) -> Encoded:
        if settings.prompt not in ("", " "):
            return super().encode(settings)
        question = getattr(self.templates, f"image_caption_prompt_{'en' if settings.use_en_prompt else 'cn'}")
        caption = self.cached(self.text_encoder.write, question, settings.inputs.vision_inputs).strip()
        encoded = super().encode(settings.derive(prompt=caption))
        return replace(encoded, revised_prompt=caption)

    def encode_canvas(self, settings: QwenLayeredSettings) -> tuple[Tensor, Tensor]:
        """The picture as the whole and as the first layer, under transparent ones. Together they show it unchanged."""
        picture = super().encode_canvas(settings)
        clear = self.cached(self.distribution_of_clear, settings.width, settings.height)
        means, deviations = zip(picture, picture, *[clear] * (settings.layers - 1), strict=True)
        return torch.cat(means), torch.cat(deviations)

    def distribution_of_clear(self, width: int, height: int) -> tuple[Tensor, Tensor]:
        return self.distribution_of(Picture.of(Image.new("RGBA", (width, height))))


class QwenEditDenoiser(QwenDenoiser[QwenEditSettings]):
    """A denoiser that reads the canvas's sample as its reference too, as the stock pipeline for inpainting does."""

    def prepare(self, settings: QwenEditSettings, encoded: Encoded, noise: Noise) -> State[QwenEditSettings]:
        if encoded.canvas is not None and settings.inputs.references == (settings.inputs.canvas,):
            encoded = replace(encoded, references=(encoded.canvas,))
        return super().prepare(settings, encoded, noise)


class QwenEditPlusDenoiser(QwenDenoiser[QwenEditSettings]):
    """A denoiser that starts from the canvas's mean, as it reads its references."""

    samples_canvas = False


class QwenLayeredDenoiser(QwenDenoiser[QwenLayeredSettings]):
    """A denoiser whose frames are the whole picture and then its layers, all RGBA."""

    has_layers = True
    samples_canvas = False

    def __init__(self, loader: Loader) -> None:
        loader.require("transformer", zero_cond_t=False)  # stock would take all the layers for clean
        super().__init__(loader)

    def frames(self, settings: QwenLayeredSettings, grids: list[Grid]) -> list[range]:
        return [range(settings.latent_frames), range(-1, 0)]

    def schedule(self, settings: QwenLayeredSettings, image_tokens: int) -> Schedule:
        return replace(super().schedule(settings, image_tokens), mu=(image_tokens / 256) ** 0.5)

    def combine(self, settings: QwenLayeredSettings, *predictions: Tensor) -> Tensor:
        if settings.cfg_normalize:
            return super().combine(settings, *predictions)
        return guide(predictions[0], predictions[1], settings.true_cfg_scale)


class QwenLayeredDecoder(QwenDecoder):
    """A decoder of each layer. The first frame, the whole picture, is left out."""

    def decode(self, settings: QwenSettings, denoised: Denoised) -> Tensor:
        return torch.cat([self.vae.decode(layer[None, :, None])[0] for layer in denoised.latents[1:]], dim=1)


QwenEdit = Stages(QwenEditEncoder, QwenEditDenoiser, QwenDecoder)
QwenEditPlus = Stages(QwenEditPlusEncoder, QwenEditPlusDenoiser, QwenDecoder)
QwenLayered = Stages(QwenLayeredEncoder, QwenLayeredDenoiser, QwenLayeredDecoder)
