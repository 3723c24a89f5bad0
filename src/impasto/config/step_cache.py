"""The step cache's settings, under their own names and under those of the caches that it stands in for."""

import json
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

CacheBackend = Literal["none", "step_cache", "tea_cache", "cache_dit", "mag_cache", "sea_cache"]

_THRESHOLDS = ("threshold", "rel_l1_thresh", "residual_diff_threshold", "mag_threshold", "sea_threshold")
# Other caches' keys that have no counterpart here. They pass at their defaults, which ask for nothing.
_FOREIGN: dict[str, Any] = dict(Fn_compute_blocks=1, Bn_compute_blocks=0, enable_taylorseer=False, taylorseer_order=1)
_FOREIGN |= dict(coefficients=None, scm_steps_mask_policy=None, scm_steps_policy="dynamic", mag_retention_ratio=0.1)


class StepCacheConfig(BaseModel):
    """When a step may reuse the last forward's result, and how often."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    threshold: float = Field(default=0.1, ge=0, allow_inf_nan=False, validation_alias=AliasChoices(*_THRESHOLDS))
    max_warmup_steps: int = Field(default=3, ge=0)
    max_cached_steps: int = Field(default=-1, ge=-1)
    max_continuous_cached_steps: int = Field(
        default=3, ge=0, validation_alias=AliasChoices("max_continuous_cached_steps", "mag_max_skip_steps")
    )

    @model_validator(mode="before")
    @classmethod
    def _without_foreign_keys(cls, given: Any) -> Any:
        given = json.loads(given) if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        if len(names := [name for name in _THRESHOLDS if name in given]) > 1:
            raise ValueError(f"{names[0]} and {names[1]} are one setting here; give one of them")
        for key in given.keys() & _FOREIGN:
            if given[key] != _FOREIGN[key]:
                raise ValueError(f"{key} has no counterpart in this cache, which skips whole steps; leave it out")
        return {key: value for key, value in given.items() if key not in _FOREIGN}
