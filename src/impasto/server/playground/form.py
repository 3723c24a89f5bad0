"""Which fields the page shows for a model, and what they start with."""

from dataclasses import replace
from typing import Any, get_args

from impasto.catalog import control
from impasto.catalog.canvas import accepted_pictures
from impasto.catalog.model import DEMO_FOLDER, Model
from impasto.catalog.resolve import resolve_defaults
from impasto.catalog.samplers import Sampler
from impasto.catalog.settings import Settings
from impasto.catalog.settings_kinds import CanvasSettings, ClipSettings
from impasto.errors import RequestError

_NUMBERS = ("width", "height", "num_inference_steps", "guidance_scale", "true_cfg_scale")
_NEED_AN_INPUT = ("strength", *control.SETTINGS)
_DEMO_SIDE = 128
_DEMO_HINT = (
    "The demo draws a circle, square, triangle, cross or ring,"
    " in red, green, blue, yellow, orange, purple, black or white."
    f" It knows {_DEMO_SIDE}x{_DEMO_SIDE} only."
)


def describe_form(model: Model, defaults: Settings) -> dict[str, Any]:
    inputs = _input_counts(model, defaults)
    shown = _defaults(model, defaults)
    is_demo = model.checkpoint.folder == DEMO_FOLDER.absolute()
    return {
        "defaults": shown,
        "presets": _presets(model, defaults, shown),
        "samplers": [name for name in get_args(Sampler) if _resolved(model, defaults, sample_solver=name)],
        "inputs": {name: {"least": counts[0], "most": counts[-1]} for name, counts in inputs.items() if counts[-1]},
        "takes_prompt": model.has_family or "prompt" in model.checkpoint.call,
        "size_multiple": model.token_side,
        "least_side": model.token_side * defaults.min_tokens_across,
        "only_side": _DEMO_SIDE if is_demo else None,
        "least_pictures": inputs["image"][0],
        "most_pictures": inputs["image"][-1],
        "takes_mask": 1 in inputs["mask"] and not defaults.video_is_control,
        "layers": getattr(defaults, "layers", 1),
        "example": "a red circle on a white background" if is_demo else "",
        "hint": _DEMO_HINT if is_demo else "",
    }


def _input_counts(model: Model, defaults: Settings) -> dict[str, range]:
    """How many files a request may have in each field."""

    def one_if(is_taken: bool) -> range:
        return range(2) if is_taken else range(1)

    checkpoint = model.checkpoint
    pictures = accepted_pictures(type(defaults), checkpoint)
    has_keyframes = defaults.places_keyframes()
    takes_mask = defaults.takes_mask if model.has_family else "mask_image" in checkpoint.call
    needs_mask = defaults.needs_mask or (pictures[0] > 0 and checkpoint.call.get("mask_image", {}).get("required"))
    return {
        "image": pictures,
        "last_image": one_if(has_keyframes),
        "reference_images": pictures if has_keyframes else range(1),
        "mask": range(1, 2) if needs_mask else one_if(takes_mask),
        "control_image": one_if(model.has_controlnet or "control_image" in checkpoint.call),
        "video_reference": max(defaults.video_counts, one_if(defaults.takes_video(checkpoint)), key=len),
        "mask_video": one_if(defaults.video_is_control),
        "audio": defaults.voice_counts,
    }


def _defaults(model: Model, defaults: Settings) -> dict[str, Any]:
    """Of each setting that the model takes. None leaves it to the model."""
    names = [*_NUMBERS, *control.SETTINGS, *(("num_frames", "fps") if isinstance(defaults, ClipSettings) else ())]
    if model.has_family:
        known = defaults.model_dump()
        names.append("sample_solver")
    else:
        known = {name: argument["default"] for name, argument in model.checkpoint.call.items()}
        known |= defaults.model_dump(exclude_unset=True)
    if not model.has_family or _has_canvas(model, defaults):
        names.append("strength")
    if _resolved(model, defaults, negative_prompt="a"):
        names.append("negative_prompt")
    return {name: known[name] for name in names if name in known}


def _has_canvas(model: Model, defaults: Settings) -> bool:
    """Whether a request can start from a picture or a video, as far as its `strength` says."""
    if not isinstance(defaults, CanvasSettings) or defaults.video_is_control:
        return False
    return defaults.starts_from_pictures or defaults.takes_video(model.checkpoint)


def _presets(model: Model, defaults: Settings, shown: dict[str, Any]) -> dict[str, Any]:
    """The defaults that the page fills in and sends: those that mean the same when a request spells them out.

    Not all do. Qwen-Image, for one, guides as soon as a request names its `true_cfg_scale`.
    """

    def meaning(**asked: Any) -> object:
        settings = _resolved(model, defaults, **asked)
        return settings and (settings.model_dump(), settings.__pydantic_private__)

    plain = meaning()
    given = {name: value for name, value in shown.items() if value is not None and name not in _NEED_AN_INPUT}
    return {name: value for name, value in given.items() if meaning(**{name: value}) == plain}


def _resolved(model: Model, defaults: Settings, **asked: Any) -> Settings | None:
    """The settings of a request with no inputs, or None if it is refused. That can depend on the checkpoint."""
    try:
        return resolve_defaults(replace(model, card=defaults.model_dump(exclude_unset=True)), asked)
    except RequestError:
        return None
