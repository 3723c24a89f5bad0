"""The profiler's settings, under vLLM-Omni's names."""

import json
import os
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator, model_validator

from impasto.config.paths import absolute

# vLLM's keys that have no counterpart here. They pass at their defaults, which ask for nothing.
_FOREIGN = {
    "wait_iterations": ("0", "use delay_iterations"),
    "warmup_iterations": ("0", "use delay_iterations"),
    "capture_torch_profiler": ("false", "start a profile before the first request"),
    "torch_profiler_activities": ("none", "the CPU is recorded, and the GPU where there is one"),
    "detailed_trace_annotation": ("false", "use torch_profiler_record_shapes"),
}
# These change nothing: the front process is never profiled, and vLLM counts active iterations only after a wait.
_IDLE = ("ignore_frontend", "active_iterations")


class ProfilerConfig(BaseModel):
    """What a profile records, and where it goes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    profiler: Literal["torch", "cuda"] | None = None  # cuda only opens and closes Nsight Systems' capture range
    torch_profiler_dir: str = ""
    torch_profiler_with_stack: bool = True
    torch_profiler_with_flops: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_record_shapes: bool = False
    torch_profiler_use_gzip: bool = True
    torch_profiler_dump_cuda_time_total: bool = True
    delay_iterations: NonNegativeInt = 0  # steps that pass before the recording begins
    max_iterations: NonNegativeInt = 0  # steps after which it ends; 0 is never

    @model_validator(mode="before")
    @classmethod
    def _without_foreign_keys(cls, given: Any) -> Any:
        given = json.loads(given) if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        for key, (default, advice) in _FOREIGN.items():
            if str(given.get(key, default)).lower() != default:
                raise ValueError(f"{key} is not supported; {advice}")
        return {key: value for key, value in given.items() if key not in (*_FOREIGN, *_IDLE) and value is not None}

    @field_validator("torch_profiler_dir", mode="before")
    @classmethod
    def _absolute(cls, folder: Any) -> str:
        if not isinstance(folder, str | os.PathLike) or "://" in str(folder) or "\0" in str(folder):
            raise ValueError("must be the path of a local folder")
        return absolute(folder) if folder else ""

    @model_validator(mode="after")
    def _check_that_each_key_applies(self) -> Self:
        if self.profiler == "torch" and not self.torch_profiler_dir:
            raise ValueError("the profiler torch needs a torch_profiler_dir")
        for name, field in type(self).model_fields.items():
            if getattr(self, name) == field.default:
                continue
            if name.startswith("torch_") and self.profiler != "torch":
                raise ValueError(f"{name} needs the profiler torch")
            if self.profiler is None:
                raise ValueError(f"{name} needs a profiler")
        return self
