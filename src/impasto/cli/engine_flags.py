"""Flags for the engine's settings, made from the settings' own descriptions."""

import argparse
from typing import Any

from pydantic.fields import FieldInfo

from impasto.cli.flag_file import as_given
from impasto.cli.help_page import section
from impasto.cli.setting_flags import flag_for, setting_options
from impasto.config.engine import EngineConfig
from impasto.config.parallel import DiffusionParallelConfig
from impasto.config.upstream import FIXED, IDLE_SWITCHES, IDLE_VALUES, OTHER_NAMES, RENAMED

MODEL_HELP = "a Hugging Face id such as Qwen/Qwen-Image, a folder, or a file of weights"

# Titles of the help's groups, to which other modules add flags too.
MODEL_GROUP = "the model and its files"
REPLICAS_GROUP = "replicas and devices (a replica is one copy of the model, on its own devices)"
LIMITS_GROUP = "limits on requests"
FAULTS_GROUP = "timeouts and faults"
LOGS_GROUP = "logs, traces and profiles"
_UPSTREAM_GROUP = "for those who come from vLLM or vLLM-Omni"

_PARALLEL: dict[str, FieldInfo] = DiffusionParallelConfig.__pydantic_fields__  # type: ignore[attr-defined]
_SETTINGS = {name: info for name, info in EngineConfig.model_fields.items() if info.description} | _PARALLEL
_IDLE_PARALLEL = [name for name, info in _PARALLEL.items() if not info.description]
_GROUPS = {
    MODEL_GROUP: """
        revision download_dir hf_token dtype transformer_weights_path component_paths component_weights_paths
        controlnet model_card default_sampling_params model_class_name diffusion_load_format num_weight_load_threads
        disable_multithread_weight_load""",
    "LoRA adapters": """
        lora_path lora_scale lora_dir lora_modules enable_lora lora_backend max_loras max_cpu_loras max_lora_rank""",
    "memory": """
        gpu_memory_utilization quantization enable_cpu_offload enable_layerwise_offload offload_modulation
        vae_use_tiling enable_sleep_mode""",
    "speed": "enforce_eager cache_backend cache_config diffusion_attention_backend enable_prompt_embed_cache",
    REPLICAS_GROUP: """
        num_replicas devices elastic encoder_devices decoder_devices max_replicas min_replicas scale_up_delay
        scale_down_delay distributed_executor_backend ray_address""",
    "one replica on several devices (`impasto plan` chooses among these)": """
        tensor_parallel_size ulysses_degree ring_degree cfg_parallel_size data_parallel_size enable_expert_parallel
        text_encoder_tp_size use_hsdp hsdp_shard_size hsdp_replicate_size vae_patch_parallel_size vae_parallel_mode""",
    "the queue and batching": """
        scheduling_policy omni_lb_policy max_num_seqs max_num_batched_tokens max_paused_requests max_queued_requests
        max_queued_bytes""",
    LIMITS_GROUP: "max_generated_image_size max_request_memory max_step_seconds",
    FAULTS_GROUP: "request_timeout startup_timeout watchdog_timeout probe_timeout snapshot_interval",
    LOGS_GROUP: "profiler_config",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "ulysses_degree": ["--usp"],
    "ring_degree": ["--ring"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "api_server_count": ["-asc"],
    "quantization": ["-q"],
}
_OTHER_FLAGS = [name for name in OTHER_NAMES if name not in (*EngineConfig.model_fields, "deploy_config", "mode")]
_OTHER_HELP = {
    **{name: f"the same as {flag_for(ours)}" for name, ours in RENAMED.items()},
    **{name: f"can only be {value}" for name, value in FIXED.items()},
    "diffusers_call_kwargs": "the same as --default-sampling-params",
    "flow_shift": "the default shift of the noise levels, for requests that give none",
    "boundary_ratio": "the default noise level at which Wan 2.2 changes to its second transformer",
    "model_paths": "the same as --component-paths",
    "transformer_path": "the same as --component-paths.transformer",
    "vae_path": "the same as --component-paths.vae",
    "gguf_model": "the same as --transformer-weights-path, for a GGUF file",
    "quantization_config": "JSON whose method is taken as --quantization",
    "diffusion_quantization_config": "the same as --quantization-config",
    "diffusion_offload_config": "JSON whose mode, module or layer, turns on that kind of offload",
    "load_format": "dummy is --diffusion-load-format dummy; auto, hf, safetensors and gguf change nothing",
    "stage_overrides": 'JSON with settings under "0", which beat the other flags',
    "init_timeout": "the same as --startup-timeout, unless that is given",
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each of the engine's settings. An omitted one stays None, so that a stage file can fill it."""
    for name, title in _GROUP_OF.items():
        _add_setting(section(parser, title), name)

    upstream = section(parser, _UPSTREAM_GROUP)
    upstream.add_argument(
        "--stage-configs-path",
        "--deploy-config",
        metavar="FILE",
        help="settings from a vLLM-Omni stage file, in YAML; flags beat it",
    )
    for name in _SETTINGS:
        if name not in _GROUP_OF:
            _add_setting(upstream, name)
    for name in _OTHER_FLAGS:
        words = argparse.SUPPRESS if name in IDLE_VALUES else _OTHER_HELP[name]
        upstream.add_argument(flag_for(name), *_SHORT_FLAGS.get(name, []), type=as_given, metavar="VALUE", help=words)
    for name in IDLE_SWITCHES:
        action = "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction
        upstream.add_argument(flag_for(name), action=action, help=argparse.SUPPRESS)
    idle = sorted([*IDLE_SWITCHES, *_IDLE_PARALLEL, *(name for name in _OTHER_FLAGS if name in IDLE_VALUES)])
    parser.epilog = f"These flags of vLLM's are accepted, and change nothing: {', '.join(map(flag_for, idle))}."


def _add_setting(group: argparse._ArgumentGroup, name: str) -> None:
    options = setting_options(name, _SETTINGS[name])
    if name == "hf_token":  # alone, it asks for the stored one
        options |= {"nargs": "?", "const": True}
    if name in _IDLE_PARALLEL:
        options["help"] = argparse.SUPPRESS
    group.add_argument(flag_for(name), *_SHORT_FLAGS.get(name, []), **options)


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("stage_configs_path", *_OTHER_FLAGS, *_SETTINGS)}
