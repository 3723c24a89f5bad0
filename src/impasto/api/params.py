"""What a caller passes to `generate`, and its translation into a request."""

import copy
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypedDict

import numpy as np
from PIL import Image

from impasto.errors import RequestError, nearest
from impasto.media.pictures import read_mask, read_picture
from impasto.media.sounds import read_voice
from impasto.request import Noise, Request, merge_settings

OUTPUT_TYPES = ("pil", "np", "pt", "latent")


class OmniTextPrompt(TypedDict, total=False):
    prompt: str
    negative_prompt: str | None
    multi_modal_data: dict[str, Any]  # `image` and `audio` (each one or a list), and `mask_image`
    modalities: list[str]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in the engine's `lora_dir`. Without a path, the name is the path. The id is not used."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""


def stable_lora_int_id(lora_path: str | os.PathLike[str]) -> int:
    return 1 + zlib.crc32(os.fsencode(lora_path))


@dataclass(kw_only=True)
class OmniDiffusionSamplingParams:
    """A field that is left alone takes the model's default. One that the model lacks is refused by name."""

    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    num_inference_steps: int | None = None
    sigmas: list[float] | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    boundary_ratio: float | None = None
    max_sequence_length: int | None = None
    num_outputs_per_prompt: int | None = None
    seed: int | None = None
    generator: Any = None  # a torch.Generator, or one for each output; it is copied, not advanced
    generator_device: str | None = None
    latents: Any = None
    output_type: str | None = None
    frame_rate: float | None = None
    timesteps: Any = None
    strength: float | None = None
    guidance_rescale: float | None = None
    eta: float | None = None
    layers: int | None = None
    resolution: int | None = None
    cfg_normalize: bool | None = None
    use_en_prompt: bool | None = None
    lora_request: LoRARequest | None = None
    lora_scale: float = 1.0
    extra_args: dict[str, Any] = field(default_factory=dict)

    # vLLM-Omni's fields for other features, with its defaults.
    quality: str | None = None
    decode_timestep: float | None = None
    decode_noise_scale: float | None = None
    return_trajectory_latents: bool = False
    return_trajectory_decoded: bool = False
    enable_frame_interpolation: bool = False
    frame_interpolation_exp: int = 1
    frame_interpolation_scale: float = 1.0
    frame_interpolation_model_path: str | None = None

    def clone(self) -> Self:
        return replace(self, extra_args=copy.deepcopy(self.extra_args))


def gather_options(params: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What was set, from a params object (or a list with one for each stage) and from plain keywords."""
    if isinstance(params, list | tuple):
        if len(params) != 1:
            raise RequestError(
                f"sampling params come one per stage, not per prompt: expected 1, got {len(params)}",
                param="sampling_params_list",
            )
        (params,) = params
    if params is None:
        params = OmniDiffusionSamplingParams()
    if not isinstance(params, OmniDiffusionSamplingParams):
        raise RequestError(
            f"sampling params must be OmniDiffusionSamplingParams (got {type(params).__name__})",
            param="sampling_params_list",
        )
    changed = {
        each.name: value
        for each in fields(params)
        if (value := getattr(params, each.name)) is not None and (each.default is None or value != each.default)
    }
    keywords = dict(keywords)
    options = merge_settings(changed.pop("extra_args", None), keywords.pop("extra_args", None), changed, keywords)
    if options.get("output_type", "pil") not in OUTPUT_TYPES:
        raise RequestError(
            f"output_type must be one of {', '.join(OUTPUT_TYPES)} (got {options['output_type']!r})",
            param="output_type",
        )
    return options


def build_request(prompt: Any, options: Mapping[str, Any]) -> Request:
    parts: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(parts, Mapping) or not isinstance(parts.get("prompt"), str):
        raise RequestError(
            f"a prompt must be a string, or a dict with a string under 'prompt' (got {prompt!r:.60})", param="prompt"
        )
    for name, value in parts.items():
        if (
            name not in OmniTextPrompt.__annotations__
            and value is not None
            and not (isinstance(value, dict) and not value)
        ):
            raise RequestError(
                f"{name!r} in a prompt is not supported{nearest(str(name), OmniTextPrompt.__annotations__)}",
                param=str(name),
            )
    settings = merge_settings(options, {"negative_prompt": parts.get("negative_prompt")})
    lora = _lora(settings.pop("lora_request", None), settings.pop("lora_scale", 1.0))
    settings = merge_settings(settings, {"lora": lora})
    count = settings.pop("num_outputs_per_prompt", None)
    device = settings.pop("generator_device", None)
    seed = settings.pop("seed", None)
    noise = _given_noise(settings.pop("generator", None), settings.pop("latents", None), count)
    decode = settings.pop("output_type", None) != "latent"
    media = dict(parts.get("multi_modal_data") or {})
    audio = media.pop("audio", None)
    voices = [read_voice(each) for each in (audio if isinstance(audio, list) else [audio]) if each is not None]
    inputs = (*_pictures(media, settings), voices)
    return Request(parts["prompt"], settings, count, seed, device and str(device), noise, decode, *inputs)


def _lora(request: Any, scale: float) -> dict[str, Any] | None:
    """As the HTTP routes take it."""
    if request is None:
        if scale != 1:
            raise RequestError("lora_scale needs a lora_request", param="lora_scale")
        return None
    if not isinstance(request, LoRARequest):
        raise RequestError(f"lora_request must be a LoRARequest (got {type(request).__name__})", param="lora_request")
    return {"path": str(request.lora_path or request.lora_name), "scale": scale}


def _pictures(media: dict[str, Any], settings: dict[str, Any]) -> tuple[list[Image.Image], Image.Image | None]:
    """From `multi_modal_data`; or, in the older form of the call, from among the settings."""
    pictures: list[Image.Image] = []
    mask = None
    for name in ("image", "pil_image", "reference_image", "last_image", "mask_image", "mask"):
        for given in (media.pop(name, None), settings.pop(name, None)):
            if given is not None and name.startswith("mask"):
                mask = read_mask(given, name)
            elif given is not None and name == "last_image" and not pictures:
                raise RequestError("last_image needs a first image too, as image", param="last_image")
            elif given is not None:
                pictures += [
                    read_picture(each, name) for each in (given if isinstance(given, list | tuple) else [given])
                ]
    if unknown := [name for name, value in media.items() if value is not None]:
        raise RequestError(
            f"{unknown[0]!r} in multi_modal_data is not supported{nearest(str(unknown[0]), ['image', 'audio'])}",
            param=str(unknown[0]),
        )
    return pictures, mask


def _given_noise(generator: Any, latents: Any, count: int | None) -> list[Noise] | None:
    if latents is not None:
        rows = np.asarray(latents.detach().float().cpu() if hasattr(latents, "detach") else latents, np.float32)
        noise = [Noise(latents=row[None]) for row in rows]
    elif isinstance(generator, list | tuple):
        noise = [_snapshot(each) for each in generator]
    elif generator is not None:
        noise = [replace(_snapshot(generator), skip=index) for index in range(1 if count is None else count)]
    else:
        return None
    if not noise or count not in (None, len(noise)):
        raise RequestError(
            f"num_outputs_per_prompt is {count}, but the generators or latents make {len(noise)}",
            param="num_outputs_per_prompt",
        )
    return noise


def _snapshot(generator: Any) -> Noise:
    if not hasattr(generator, "get_state"):
        raise RequestError(f"generator must be a torch.Generator (got {type(generator).__name__})", param="generator")
    return Noise(state=generator.get_state().numpy().tobytes(), on_device=generator.device.type != "cpu")
