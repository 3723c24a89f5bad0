"""The functions that vLLM-Omni's example scripts import beside `Omni`, with its names and arguments.

There, most of them look up how one model differs from the rest. Here every model is one stage that takes the same
prompt, so several have one answer.
"""

import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from impasto.api.omni import AsyncOmni, Omni
from impasto.api.params import OmniDiffusionSamplingParams, OmniTextPrompt
from impasto.catalog import hub
from impasto.catalog.families import DEMO
from impasto.catalog.inputs import opaque
from impasto.catalog.model import DEMO_FOLDER, open_model
from impasto.catalog.registry import installed
from impasto.catalog.sources import read_json
from impasto.config.build import build_config
from impasto.errors import ImpastoError, RequestError
from impasto.media.pictures import read_mask, read_picture
from impasto.media.videos import encode_video
from impasto.request import Sound

logger = logging.getLogger("impasto.script")

ModelName = str | os.PathLike[str]


def get_model_class_name(omni: Omni | AsyncOmni) -> str:
    """The class of the loaded model's pipeline, such as `QwenImagePipeline`."""
    return omni._engine.model.checkpoint.pipeline


def resolve_model_class_name(model: ModelName | None, revision: str | None = None) -> str | None:
    """The same, from a model's configs. None if it cannot be served; `Omni` then says why."""
    try:
        return open_model(build_config(model=model, revision=revision), weights=False).checkpoint.pipeline
    except ImpastoError:
        return None


def get_hf_file_to_dict(file_name: str, model: ModelName, revision: str | None = None) -> dict[str, Any] | None:
    """A JSON file of a model in a folder or on the hub. None if it has no such file."""
    folder = DEMO_FOLDER if model == DEMO else Path(model).expanduser()
    if not folder.exists():
        folder = hub.download(os.fspath(model), revision, [file_name])
    return read_json(folder / file_name) if (folder / file_name).is_file() else None


def get_extra_body_params(model_class_name: str | None) -> frozenset[str]:
    """The names that a family takes in `extra_args`. It is empty for a stock pipeline, and scripts then pass all."""
    if (family := installed().family_of(model_class_name or "")) is None:
        return frozenset()
    return frozenset({*family.settings.model_fields, *family.settings.aliases, "lora"} - {"prompt"})


def apply_declared_extra_args(
    sampling_params: OmniDiffusionSamplingParams, declared_params: Collection[str], user_kwargs: Mapping[str, Any]
) -> None:
    """Adds the declared settings to `extra_args`, and names the others in the log."""
    given = {name: value for name, value in user_kwargs.items() if value is not None}
    if others := sorted(given.keys() - declared_params):
        logger.warning("Left out, since this model has no such setting: %s", ", ".join(map(repr, others)))
    declared = {name: value for name, value in given.items() if name in declared_params}
    sampling_params.extra_args = (sampling_params.extra_args or {}) | declared


def clone_sampling_params(params: OmniDiffusionSamplingParams) -> OmniDiffusionSamplingParams:
    return params.clone()


def build_text_to_image_prompt(
    model_class_name: str | None, prompt: OmniTextPrompt, height: int | None = None, width: int | None = None
) -> OmniTextPrompt:
    """The prompt as it is. The size belongs in the sampling params."""
    return prompt


def build_image_to_image_prompt(
    model_class_name: str | None,
    prompt: str,
    negative_prompt: str | None,
    input_image: Any,
    height: int | None = None,
    width: int | None = None,
) -> OmniTextPrompt:
    """A prompt with one picture or a list of them. The size belongs in the sampling params."""
    return {"prompt": prompt, "negative_prompt": negative_prompt, "multi_modal_data": {"image": input_image}}


def build_image_to_video_prompt(
    model_class_name: str | None,
    prompt: OmniTextPrompt,
    height: int | None = None,
    width: int | None = None,
    num_frames: int | None = None,
) -> OmniTextPrompt:
    """The prompt as it is. The size and the length belong in the sampling params.

    A model that a video steers would take a lone `image` for a reference, so for it that becomes a clip with a mask.
    """
    family = installed().family_of(model_class_name or "")
    if family is None or not family.settings.video_is_control:
        return prompt
    media = {name: value for name, value in (prompt.get("multi_modal_data") or {}).items() if value is not None}
    if "image" not in media or media.keys() & {"last_image", "video"}:
        return prompt
    if not num_frames:
        raise RequestError("this model needs num_frames, to make a clip of the image", param="num_frames")
    clip = _control_clip(media.pop("image"), media.pop("mask", None), num_frames)
    return prompt | {"multi_modal_data": media | clip}


def _control_clip(image: Any, mask: Any, frames: int) -> dict[str, Any]:
    """A video that is grey where it is to be drawn, and its mask: after the image, or inside the image's own mask."""
    picture = opaque(read_picture(image))
    grey = Image.new("RGB", picture.size, "grey")
    if mask is None:
        kept, drawn = (Image.new("L", picture.size, colour) for colour in ("black", "white"))
        return dict(video=[picture, *[grey] * (frames - 1)], mask=[kept, *[drawn] * (frames - 1)])
    mask = read_mask(mask).resize(picture.size)
    greyed = Image.composite(grey, picture, mask.point(lambda level: 255 if level > 128 else 0))
    return dict(video=[greyed] * frames, mask=mask)


def should_init_extra_args_for_non_diffusion_stages(model_class_name: str | None) -> bool:
    """False: there is no other stage."""
    return False


def get_ar_input_builder(model_class_name: str | None) -> None:
    """None: a model that writes text before it draws takes a plain prompt too."""


def get_ar_tokenizer_validator(model_class_name: str | None) -> None:
    """None: a script has no prompt to tokenize."""


def get_video_generation_defaults(model_class_name: str | None, extra_body: Mapping[str, Any] | None = None) -> None:
    """None, as in vLLM-Omni for every family here, so a script keeps its own presets."""


def should_preserve_reference_image_size(
    model_class_name: str | None, *, model: ModelName | None = None, revision: str | None = None
) -> bool:
    """False, as in vLLM-Omni for every family here, so a script scales a first frame to the clip's size."""
    return False


def get_output_tensor_range(model_class_name: str | None) -> str:
    """The range of the pixels with `output_type="pt"`."""
    return "zero_to_one"


def mux_video_audio_bytes(
    video_frames: np.ndarray,
    audio_waveform: np.ndarray | None = None,
    *,
    fps: float = 25.0,
    audio_sample_rate: int = 44100,
) -> bytes:
    """An MP4 of uint8 (frames, height, width, 3), with mono or stereo sound whose channels lie along either axis."""
    if audio_waveform is None:
        return encode_video(video_frames, fps)
    samples = np.atleast_2d(np.asarray(audio_waveform, np.float32))
    channels_first = samples.T if len(samples) > samples.shape[1] else samples
    return encode_video(video_frames, fps, Sound(channels_first, audio_sample_rate))
