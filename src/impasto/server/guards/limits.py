"""Holds a request to the operator's limits, before it is queued."""

from collections.abc import Mapping
from typing import Any

from impasto.catalog.samplers import predictions_for
from impasto.errors import ConfigError, RequestError
from impasto.server.options import HttpOptions

LIMIT_OF = {"n": "max_outputs", "num_inference_steps": "max_steps", "num_frames": "max_frames"}


def check_limits(settings: Mapping[str, Any], options: HttpOptions) -> None:
    """Refuses the first setting that is over its limit, and names the flag."""
    for name, value in settings.items():
        if name in LIMIT_OF and isinstance(value, int):
            _check_number(name, value, options)
        elif "prompt" in name and isinstance(value, str):
            _check_prompt(name, value, options)
    _check_predictions(settings.get("num_inference_steps"), settings.get("sample_solver"), options.max_steps)


def check_defaults(defaults: Mapping[str, Any], options: HttpOptions) -> None:
    """Refuses defaults that are over a limit. The server would otherwise refuse every request that relies on them."""
    try:
        check_limits(defaults, options)
    except RequestError as error:
        raise ConfigError(
            f"a default is over its limit: {error}. Raise the limit, or lower the default with"
            " --default-sampling-params"
        ) from None


def _check_number(name: str, value: int, options: HttpOptions) -> None:
    most = getattr(options, LIMIT_OF[name])
    if value > most:
        flag = "--" + LIMIT_OF[name].replace("_", "-")
        raise RequestError(f"{name}: must be at most {most} (got {value!s:.30}; {flag})", param=name)


def _check_predictions(steps: Any, sampler: Any, most: int) -> None:
    if isinstance(steps, int) and (count := predictions_for(steps, sampler)) > most:
        problem = f"{steps} steps of {sampler} count as {count}, and there may be at most {most} (--max-steps)"
        raise RequestError(f"num_inference_steps: {problem}", param="num_inference_steps")


def _check_prompt(name: str, text: str, options: HttpOptions) -> None:
    most = options.max_prompt_length
    if len(text) > most:
        problem = f"must have at most {most} characters (got {len(text)}; --max-prompt-length)"
        raise RequestError(f"{name:.80}: {problem}", param=name)
