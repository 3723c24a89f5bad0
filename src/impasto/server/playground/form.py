"""Which fields the page shows for a model, and what they start with."""

from typing import Any

from impasto.catalog.canvas import accepted_pictures
from impasto.catalog.model import DEMO_FOLDER, Model
from impasto.catalog.resolve import resolve_defaults
from impasto.catalog.settings import Settings
from impasto.catalog.settings_kinds import CanvasSettings, ClipSettings
from impasto.errors import RequestError

_NUMBERS = ("width", "height", "num_inference_steps", "guidance_scale", "true_cfg_scale")
_DEMO_HINT = (
    "The demo draws a circle, square, triangle, cross or ring,"
    " in red, green, blue, yellow, orange, purple, black or white."
)


def describe_form(model: Model, defaults: Settings) -> dict[str, Any]:
    counts = accepted_pictures(type(defaults), model.checkpoint)
    is_demo = model.checkpoint.folder == DEMO_FOLDER.absolute()
    return {
        "defaults": _defaults(model, defaults),
        "size_multiple": model.token_side,
        "least_side": model.token_side * defaults.min_tokens_across,
        "least_pictures": counts[0],
        "most_pictures": counts[-1],
        "takes_mask": defaults.takes_mask and not defaults.video_is_control
        if model.has_family
        else "mask_image" in model.checkpoint.call,
        "layers": getattr(defaults, "layers", 1),
        "example": "a red circle on a white background" if is_demo else "",
        "hint": _DEMO_HINT if is_demo else "",
    }


def _defaults(model: Model, defaults: Settings) -> dict[str, Any]:
    """Of each setting that the model takes. None leaves it to the model."""
    names = [*_NUMBERS, *(("num_frames", "fps") if isinstance(defaults, ClipSettings) else ())]
    if model.has_family:
        known = defaults.model_dump()
    else:
        known = {name: argument["default"] for name, argument in model.checkpoint.call.items()}
        known |= defaults.model_dump(exclude_unset=True)
    if not model.has_family or (isinstance(defaults, CanvasSettings) and defaults.starts_from_pictures):
        names.append("strength")
    if _takes_negative_prompt(model, defaults):
        names.append("negative_prompt")
    return {name: known[name] for name in names if name in known}


def _takes_negative_prompt(model: Model, defaults: Settings) -> bool:
    """Found by trying, since it can depend on the checkpoint."""
    try:
        resolve_defaults(model, defaults.model_dump(exclude_unset=True) | {"negative_prompt": "a"})
    except RequestError:
        return False
    return True
