"""The token and the cache folder with which the hub is reached while one model is opened."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

from impasto.config.engine import EngineConfig

Opener = TypeVar("Opener", bound=Callable[..., Any])


@dataclass(frozen=True)
class HubAccess:
    """None leaves either to the hub's client, which reads HF_TOKEN and HF_HUB_CACHE."""

    token: str | None = field(default=None, repr=False)
    cache_dir: str | None = None


# Not in the checkpoint, which is pickled and printed; nor in the environment, which other engines share.
_ACCESS: ContextVar[HubAccess | None] = ContextVar("hub_access", default=None)


def current_access() -> HubAccess:
    return _ACCESS.get() or HubAccess()


def with_configured_hub(opener: Opener) -> Opener:
    """Makes every download within the function use its settings' `hf_token` and `download_dir`."""

    @wraps(opener)
    def open_with_access(config: EngineConfig, *arguments: Any, **keywords: Any) -> Any:
        token = config.hf_token.get_secret_value() if config.hf_token else None
        before = _ACCESS.set(HubAccess(token, config.download_dir))
        try:
            return opener(config, *arguments, **keywords)
        finally:
            _ACCESS.reset(before)

    return cast(Opener, open_with_access)
