"""What a caller passes to `generate`, and its translation into a request."""

import copy
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypedDict

import numpy as np
from PIL import Image

from impasto.catalog.settings import Settings
from impasto.errors import RequestError, nearest
from impasto.media.input_videos import is_whole_video, read_video
from impasto.media.pictures import read_mask, read_picture
from impasto.media.sounds import read_voice
from impasto.request import InputVideo, Noise, Request, keyframe_settings, merge_settings

OUTPUT_TYPES = ("pil", "np", "pt", "latent")
# The options for which `build_request` or the engine reads files or scales pictures.
SLOW_TO_READ = (
    *("image", "pil_image", "last_image", "reference_image", "reference_images", "control_image"),
    *("mask", "mask_image", "video", "mask_video", "lora", "lora_request"),
)
_MEDIA = ("image", "audio", "video", "mask_image", "control_image")


class OmniTextPrompt(TypedDict, total=False):
    prompt: str
    negative_prompt: str | None
    multi_modal_data: dict[str, Any]  # `image`, `audio` (each one or a list), `mask_image`, `control_image`, `video`
    modalities: list[str]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter: a local file or folder, or one in `lora_dir`. Without a path, the name is the path."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""


def stable_lora_int_id(lora_path: str | os.PathLike[str]) -> int:
    return 1 + zlib.crc32(os.fsencode(lora_path))


@dataclass(kw_only=True)
class OmniDiffusionSamplingParams:
    """A field that is left alone takes the model's default. One that it lacks is set aside, or refused by name."""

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
    sample_solver: str | None = None
    flow_shift: float | None = None
    strength: float | None = None
    controlnet_conditioning_scale: float | None = None
    control_guidance_start: float | None = None
    control_guidance_end: float | None = None
    guidance_rescale: float | None = None
    eta: float | None = None
    layers: int | None = None
    resolution: int | None = None
    cfg_normalize: bool | None = None
    use_en_prompt: bool | None = None
    lora_request: LoRARequest | list[LoRARequest] | None = None
    lora_scale: float | list[float] = 1.0  # for all, or one for each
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


class _Options(dict[str, Any]):
    """What was set for a call. Its plain keywords are not vLLM-Omni's form, so there an unknown one is a mistake."""

    keywords: frozenset[str] = frozenset()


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
    gathered = _Options(options)
    gathered.keywords = frozenset(keywords)
    return gathered


def build_request(prompt: Any, options: Mapping[str, Any], kind: type[Settings] = Settings) -> Request:
    """`kind` is the model's, which says how some inputs are read."""
    parts: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(parts, Mapping) or not isinstance(parts.get("prompt"), str):
        raise RequestError(
            f"a prompt must be a string, or a dict with a string under 'prompt' (got {prompt!r:.60})", param="prompt"
        )
    for name, value in parts.items():
        is_empty = value is None or (isinstance(value, dict) and not value)
        if name not in OmniTextPrompt.__annotations__ and not is_empty:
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
    control = _take_one("control_image", media, settings)
    videos = [read_video(each, "video", "video") for each in _videos(_take_one("video", media, settings))]
    mask_video = _take_mask_video(media, settings)
    pictures, mask = _pictures(media, settings, kind)
    return Request(
        prompt=parts["prompt"],
        settings=settings,
        count=count,
        seed=seed,
        generator_device=device and str(device),
        noise=noise,
        decode=decode,
        pictures=pictures,
        mask=mask,
        voices=voices,
        control=None if control is None else read_picture(control, "control_image", "control_image"),
        video=videos[0] if videos else None,
        later_videos=videos[1:],
        mask_video=mask_video,
        droppable=frozenset(settings).difference(getattr(options, "keywords", options)),
    )


def _take_one(name: str, media: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Removes an input from `multi_modal_data`, or from among the settings."""
    given = [each for each in (media.pop(name, None), settings.pop(name, None)) if each is not None]
    if len(given) > 1:
        raise RequestError(f"{name} is given twice", param=name)
    return given[0] if given else None


def _take_mask_video(media: dict[str, Any], settings: dict[str, Any]) -> InputVideo | None:
    """Removes a mask for each frame: `mask_video`, or as in vLLM-Omni a list under `mask`."""
    given = [source.pop("mask") for source in (media, settings) if isinstance(source.get("mask"), list | tuple)]
    if (named := _take_one("mask_video", media, settings)) is not None:
        given.append(named)
    if len(given) > 1:
        raise RequestError("mask_video is given twice", param="mask_video")
    return read_video(given[0], "mask_video", "mask_video") if given else None


def _videos(given: Any) -> list[Any]:
    """One video or several. A list of pictures is the frames of one."""
    if given is None:
        return []
    is_several = isinstance(given, list | tuple) and len(given) > 0 and all(map(is_whole_video, given))
    return list(given) if is_several else [given]


def _lora(given: Any, scale: Any) -> list[dict[str, Any]] | None:
    """As the HTTP routes take it."""
    requests = given if isinstance(given, list | tuple) else [given]
    requests = [request for request in requests if request is not None]
    scales = list(scale) if isinstance(scale, list | tuple) else [scale] * len(requests)
    if not requests and scale not in (1, [], ()):
        raise RequestError("lora_scale needs a lora_request", param="lora_scale")
    if len(scales) != len(requests):
        raise RequestError(f"lora_scale has {len(scales)} values for {len(requests)} adapters", param="lora_scale")
    return [lora_fields(request) | {"scale": own} for request, own in zip(requests, scales, strict=True)] or None


def lora_fields(request: Any) -> dict[str, Any]:
    if not isinstance(request, LoRARequest):
        raise RequestError(f"lora_request must be a LoRARequest (got {type(request).__name__})", param="lora_request")
    name = str(request.lora_name or "") or None
    return {"name": name, "path": str(request.lora_path or "") or None, "int_id": request.lora_int_id}


def _pictures(
    media: dict[str, Any], settings: dict[str, Any], kind: type[Settings]
) -> tuple[list[Image.Image], Image.Image | None]:
    """From `multi_modal_data`; or, in the older form of the call, from among the settings."""

    def take(*names: str) -> list[tuple[Any, str]]:
        given = [(each, name) for name in names for each in (media.pop(name, None), settings.pop(name, None))]
        return [(each, name) for each, name in given if each is not None]

    def read(*names: str) -> list[Image.Image]:
        lists = [(given if isinstance(given, list | tuple) else [given], name) for given, name in take(*names)]
        return [read_picture(each, name) for sources, name in lists for each in sources]

    first = read("image", "pil_image")
    references = read("reference_image", "reference_images")
    last = read("last_image")
    if references and kind.task_of_references:
        settings.setdefault("task", kind.task_of_references)
    places_keyframes = kind.places_keyframes()
    if last and places_keyframes:
        settings |= merge_settings(settings, keyframe_settings(len(first)))
    elif last and not (first or references):
        raise RequestError("last_image needs a first image too, as image", param="last_image")
    # Keyframes are a request's last pictures.
    pictures = [*references, *first, *last] if places_keyframes else [*first, *references, *last]
    mask = None
    for given, name in take("mask_image", "mask"):
        mask = read_mask(given, name)
    if unknown := [name for name, value in media.items() if value is not None]:
        raise RequestError(
            f"{unknown[0]!r} in multi_modal_data is not supported{nearest(str(unknown[0]), _MEDIA)}",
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
