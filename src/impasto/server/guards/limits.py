"""Holds a request to the operator's limits, before it is queued."""

from collections.abc import Mapping
from typing import Any

from impasto.errors import ConfigError, RequestError
from impasto.server.options import HttpOptions

LIMIT_OF = {"n": "max_outputs", "num_inference_steps": "max_steps", "num_frames": "max_frames"}


def check_limits(settings: Mapping[str, Any], options: HttpOptions) -> None:
    for name, value in settings.items():
        if name in LIMIT_OF and isinstance(value, int) and value > (most := getattr(options, LIMIT_OF[name])):
            flag = "--" + LIMIT_OF[name].replace("_", "-")
            raise RequestError(f"{name}: must be at most {most} (got {value!s:.30}; {flag})")
        if "prompt" in name and isinstance(value, str) and len(value) > (most := options.max_prompt_length):
            raise RequestError(
                f"{name:.80}: must have at most {most} characters (got {len(value)}; --max-prompt-length)"
            )


def check_defaults(defaults: Mapping[str, Any], options: HttpOptions) -> None:
    """Or the server would start, and refuse every request that leaves the setting out."""
    try:
        check_limits(defaults, options)
    except RequestError as error:
        raise ConfigError(
            f"a default is over its limit: {error}. Raise the limit, or lower the default with"
            " --default-sampling-params"
        ) from None
