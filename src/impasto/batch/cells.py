"""Reads a table's headings and cells as spreadsheets write them."""

import json
import re
from typing import Any

from impasto.delivery.hooks import PROMPT_NAME
from impasto.errors import RequestError

_ALIASES = {
    "steps": "num_inference_steps",
    "cfg_scale": "true_cfg_scale",
    "sampler": "sample_solver",
    "control_scale": "controlnet_conditioning_scale",
    "num_outputs_per_prompt": "n",
    "mask_image": "mask",
}
_WHOLE_NUMBERS = ("seed", "n", "width", "height", "num_inference_steps", "num_frames")
# In these a comma stands between two numbers.
_LISTS = ("sigmas", "timesteps", "frame_indices", "skip_guidance_layers", "spatio_temporal_guidance_blocks")
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|NUM|NULL|SPILL|CALC|DIV/0)!)|Err:\d{3}")
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2}([,.' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]\d{3})+([.,]0+)?")


def field_name(heading: str) -> str:
    """The setting that a heading or a key means: ` Negative Prompt` is `negative_prompt`."""
    name = re.sub(r"[\s-]+", "_", heading.strip().lower())
    return _ALIASES.get(name, name)


def is_free_text(name: str) -> bool:
    """Whether a field is taken letter for letter, and never as a number or as JSON."""
    return name == "id" or bool(PROMPT_NAME.fullmatch(name))


def cell_value(name: str, text: str) -> Any:
    """What a cell that is not blank means. A number stays text, as in a flag: the model's settings give it its type."""
    if _FORMULA_ERROR.fullmatch(text):
        raise RequestError(f"{name} is {text}, which a spreadsheet left in place of a value")
    if is_free_text(name):
        return text
    if name in _WHOLE_NUMBERS:
        return _whole_number(name, text)
    if re.match(r'\{|\[\s*[-\d{\]"]', text):  # a file's name may begin with a [tag]
        return _json(name, text)
    if name not in _LISTS and re.fullmatch(r"-?\d+,\d+", text):
        return _with_decimal_point(name, text)
    return text


def _whole_number(name: str, text: str) -> str:
    if re.fullmatch(r"-?\d([.,]\d+)?[eE]\+?\d+", text):
        raise RequestError(
            f"{name} is {text}: a spreadsheet has rounded it, and its digits are lost;"
            " format the column as text, and enter the number again"
        )
    if _GROUPED_DIGITS.fullmatch(text):
        raise RequestError(f"{name} is {text!r}; write a whole number with no separators")
    whole = re.fullmatch(r"(-?\d+)[.,]0+", text)
    return whole[1] if whole else text


def _with_decimal_point(name: str, text: str) -> str:
    fraction = text.replace(",", ".")
    if _GROUPED_DIGITS.fullmatch(text):
        raise RequestError(f"{name} is {text}, which may be {fraction} or {text.replace(',', '')}; write one of those")
    return fraction


def _json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise RequestError(f"{name} begins as JSON does, and is not valid JSON (got {text!r:.60})") from None
