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
    from impasto.api.platform import detect_device_type as detect_device_type
    from impasto.api.platform import is_npu as is_npu
    from impasto.api.script_helpers import apply_declared_extra_args as apply_declared_extra_args
    from impasto.api.script_helpers import build_image_to_image_prompt as build_image_to_image_prompt
    from impasto.api.script_helpers import build_image_to_video_prompt as build_image_to_video_prompt
    from impasto.api.script_helpers import build_text_to_image_prompt as build_text_to_image_prompt
    from impasto.api.script_helpers import clone_sampling_params as clone_sampling_params
    from impasto.api.script_helpers import get_ar_input_builder as get_ar_input_builder
    from impasto.api.script_helpers import get_ar_tokenizer_validator as get_ar_tokenizer_validator
    from impasto.api.script_helpers import get_extra_body_params as get_extra_body_params
    from impasto.api.script_helpers import get_hf_file_to_dict as get_hf_file_to_dict
    from impasto.api.script_helpers import get_model_class_name as get_model_class_name
    from impasto.api.script_helpers import get_output_tensor_range as get_output_tensor_range
    from impasto.api.script_helpers import get_video_generation_defaults as get_video_generation_defaults
    from impasto.api.script_helpers import logger as logger
    from impasto.api.script_helpers import mux_video_audio_bytes as mux_video_audio_bytes
    from impasto.api.script_helpers import resolve_model_class_name as resolve_model_class_name
    from impasto.api.script_helpers import (
        should_init_extra_args_for_non_diffusion_stages as should_init_extra_args_for_non_diffusion_stages,
    )
    from impasto.api.script_helpers import should_preserve_reference_image_size as should_preserve_reference_image_size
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
    # What vLLM-Omni's example scripts import besides.
    "detect_device_type": "api.platform",
    "is_npu": "api.platform",
    "apply_declared_extra_args": "api.script_helpers",
    "build_image_to_image_prompt": "api.script_helpers",
    "build_image_to_video_prompt": "api.script_helpers",
    "build_text_to_image_prompt": "api.script_helpers",
    "clone_sampling_params": "api.script_helpers",
    "get_ar_input_builder": "api.script_helpers",
    "get_ar_tokenizer_validator": "api.script_helpers",
    "get_extra_body_params": "api.script_helpers",
    "get_hf_file_to_dict": "api.script_helpers",
    "get_model_class_name": "api.script_helpers",
    "get_output_tensor_range": "api.script_helpers",
    "get_video_generation_defaults": "api.script_helpers",
    "logger": "api.script_helpers",
    "mux_video_audio_bytes": "api.script_helpers",
    "resolve_model_class_name": "api.script_helpers",
    "should_init_extra_args_for_non_diffusion_stages": "api.script_helpers",
    "should_preserve_reference_image_size": "api.script_helpers",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'impasto' has no attribute {name!r}")
    return getattr(import_module(f"impasto.{_HOMES[name]}"), name)
