"""Impasto: an inference server and library for diffusion image and video models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from impasto.api.omni import AsyncOmni as AsyncOmni
    from impasto.api.omni import Omni as Omni
    from impasto.api.outputs import OmniRequestOutput as OmniRequestOutput
    from impasto.api.outputs import extract_images_from_outputs as extract_images_from_outputs
    from impasto.api.params import LoRARequest as LoRARequest
    from impasto.api.params import OmniDiffusionSamplingParams as OmniDiffusionSamplingParams
    from impasto.api.params import OmniTextPrompt as OmniTextPrompt
    from impasto.api.params import stable_lora_int_id as stable_lora_int_id
    from impasto.api.platform import current_omni_platform as current_omni_platform
    from impasto.config.parallel import DiffusionParallelConfig as DiffusionParallelConfig
    from impasto.errors import ImpastoError as ImpastoError

# Loaded on first use, so that the command line and the workers import only what they need.
_HOMES = {
    "AsyncOmni": "api.omni",
    "DiffusionParallelConfig": "config.parallel",
    "ImpastoError": "errors",
    "LoRARequest": "api.params",
    "Omni": "api.omni",
    "OmniDiffusionSamplingParams": "api.params",
    "OmniRequestOutput": "api.outputs",
    "OmniTextPrompt": "api.params",
    "current_omni_platform": "api.platform",
    "extract_images_from_outputs": "api.outputs",
    "stable_lora_int_id": "api.params",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'impasto' has no attribute {name!r}")
    return getattr(import_module(f"impasto.{_HOMES[name]}"), name)
