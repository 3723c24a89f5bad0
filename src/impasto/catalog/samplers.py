"""What a request may say about sampling: a sampler's name, and noise levels as `sigmas` or `timesteps`."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from impasto.config.ceilings import MAX_STEPS
from impasto.errors import RequestError

Sampler = Literal["euler", "heun", "unipc", "dpm++", "stochastic"]

MULTISTEP: tuple[Sampler, ...] = ("unipc", "dpm++")
FULL_NOISE = 1000  # as a timestep

# Beside each name, those of Wan's scripts, ComfyUI and the papers. Case, spaces, hyphens and underscores do not count.
_SPELLINGS: dict[Sampler, tuple[str, ...]] = {
    "euler": (),
    "heun": (),
    "unipc": ("unipcbh2",),
    "dpm++": ("dpm++2m", "dpmpp", "dpmpp2m", "dpmsolver++"),
    "stochastic": ("lcm",),
}
_SEPARATORS = re.compile(r"[\s_-]")
_LEAST_GAP = 1e-5  # between two sigmas, or float32 may not tell them apart


def sampler_named(name: Any) -> Sampler:
    spelling = _SEPARATORS.sub("", name).lower() if isinstance(name, str) else None
    for sampler, others in _SPELLINGS.items():
        if spelling in (sampler, *others):
            return sampler
    raise ValueError(f"must be one of {', '.join(_SPELLINGS)}")


def sampler_of(config: Mapping[str, Any]) -> Sampler | None:
    """The sampler that a scheduler with this config is, or None if a request has no name for it."""
    match config.get("_class_name"):
        case "FlowMatchEulerDiscreteScheduler":
            return "stochastic" if config.get("stochastic_sampling") else "euler"
        case "FlowMatchHeunDiscreteScheduler":
            return "heun"
        case "UniPCMultistepScheduler" if config.get("use_flow_sigmas"):
            return "unipc"
        case "DPMSolverMultistepScheduler" if config.get("use_flow_sigmas"):
            return "dpm++" if config.get("algorithm_type", "dpmsolver++") == "dpmsolver++" else None
    return None


def predictions_for(steps: int, sampler: str | None) -> int:
    """How often the network predicts. Heun does so twice in each step but the last."""
    return 2 * steps - 1 if sampler == "heun" else steps


def as_list(value: Any) -> Any:
    """An array, a tensor, or text with commas between numbers, as a list. Anything else is returned as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    elif "," not in text:  # a lone number is more likely a count of steps than a schedule
        return value
    try:
        return [int(word) if word.strip().isdecimal() else float(word) for word in text.split(",")]
    except ValueError:
        return value


def one_or_more(value: Any) -> Any:
    """As `as_list`, where a lone value is a list of one."""
    value = as_list(value)
    return value if isinstance(value, list | tuple) else [value]


def _noise_levels(given: Any, most: int) -> list[float]:
    """One level for each step. A final zero is where the last step ends, so it is left out."""
    levels = as_list(given)
    if not isinstance(levels, list | tuple):
        raise ValueError(f"must be a list of numbers, such as [{most}, {most / 2:g}]")
    levels = [level.tolist() if hasattr(level, "tolist") else level for level in levels]
    if any(isinstance(level, bool) for level in levels):
        raise ValueError("must hold only numbers")
    try:
        levels = [level if isinstance(level, Real) else float(level) for level in levels]  # a form's items are text
    except (TypeError, ValueError):
        raise ValueError("must hold only numbers") from None
    if not all(0 <= level <= most for level in levels):
        raise ValueError(f"must hold only numbers from {most}, for pure noise, down to 0")
    if levels and levels[-1] == 0:
        levels.pop()
    if not levels or 0 in levels:
        raise ValueError("must start above 0, and may reach 0 only at the end")
    if len(levels) > MAX_STEPS:
        raise ValueError(f"must come to at most {MAX_STEPS} steps, and come to {len(levels)}")
    return [float(level) for level in levels]


def first_rise(levels: Sequence[float]) -> str | None:
    """Where the levels first rise, in words. None if they never do."""
    rises = (f"{later:g} comes after {earlier:g}" for earlier, later in pairwise(levels) if later > earlier)
    return next(rises, None)


def check_gaps(sigmas: Sequence[float], sampler: Sampler | None, param: str) -> None:
    """Refuses levels by which the sampler would divide zero by zero."""
    if sampler in MULTISTEP and any(earlier - later < _LEAST_GAP for earlier, later in pairwise([*sigmas, 0])):
        raise RequestError(f"{param}: {sampler} cannot step between levels that are (nearly) the same", param=param)
    if sampler == "heun" and sigmas[-1] < _LEAST_GAP:
        raise RequestError(f"{param}: heun cannot step from a level that is nearly 0", param=param)


SamplerName = Annotated[Sampler, BeforeValidator(sampler_named)]
Sigmas = Annotated[list[float], BeforeValidator(partial(_noise_levels, most=1))]
Timesteps = Annotated[list[float], BeforeValidator(partial(_noise_levels, most=FULL_NOISE))]
