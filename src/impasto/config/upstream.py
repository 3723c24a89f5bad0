"""vLLM-Omni's names for settings. Each is translated, accepted as already so, or refused with advice."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from impasto.config.parallel import DiffusionParallelConfig
from impasto.config.refused import advice_for, turns_off
from impasto.config.yaml_file import Text, fault, placed
from impasto.errors import SECRETS, nearest, supported

RENAMED = {
    "deploy_config": "stage_configs_path",
    "device_ids": "devices",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_queued_requests",
    "max_batch_size": "max_num_seqs",
    "omni_dp_size_local": "num_replicas",
    "stage_init_timeout": "startup_timeout",
    "static_lora_scale": "lora_scale",
    "worker_backend": "distributed_executor_backend",
}
# These ask for what is always so, or tune a mechanism that is not here. None of them changes a result.
IDLE_SWITCHES = (
    *("step_execution", "trust_remote_code", "vae_use_slicing", "no_guardrails", "async_chunk"),
    *("enable_diffusion_pipeline_profiler", "enable_broadcast_weight_load"),
    *("diffusion_compile_dynamic", "log_stats", "enable_cache_dit_summary"),
    *("collect_stage_metrics", "enable_per_request_metrics", "enable_log_requests", "log_error_stack"),
    *("aggregate_engine_logging", "use_tqdm_on_load", "enable_offline_docs", "enable_fault_tolerance"),
    *("async_scheduling", "disable_custom_all_reduce", "enable_cuda_graph_decode"),
)
IDLE_VALUES = (
    *("mode", "init_sleep_seconds", "shm_threshold_bytes", "batch_timeout", "request_batch_max_wait_ms"),
    *("vae_fast_path", "vae_encode_fast_path", "hsdp_weight_load_strategy", "max_log_len"),
)
# A setting of which only upstream's default is possible.
FIXED = {"api_server_count": "1", "diffusion_compile_granularity": "regional"}
# What the video scripts always pass to `Omni`, for a kind of offload that they leave off.
_SCRIPT_DEFAULTS = (("dlo_use_allgather", True), ("dlo_resident_layers", 0))

# Methods that only say how a checkpoint is stored, which its own files say too; and the options that go with them.
STORED_FORMATS = (
    *("gguf", "int8_convrot", "bitsandbytes", "torchao", "torchao_float8_weight_only"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "nvfp4"),
)
_STORED_OPTIONS = ("quant_type", "quant_algo")
BY_COMPONENT = ("component_paths", "component_weights_paths", "model_paths")  # mappings to paths
_OFFLOAD_MODES = {"module": "enable_cpu_offload", "layer": "enable_layerwise_offload"}


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """A setting's value as a mapping. A flag gives it as JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = value
    if found is not None and not isinstance(found, Mapping):
        raise fault(name, f"{name} must be a JSON object, or hold `key: value` lines (got {value!r:.60})")
    return {placed(str(key), key if isinstance(key, Text) else name): item for key, item in (found or {}).items()}


def _only_stage(name: str, value: Any) -> dict[str, Any]:
    """An object's settings for stage 0, the only one. vLLM-Omni keys some objects by stage id."""
    found = as_mapping(name, value)
    if others := [key for key in found if key.isdecimal() and key != "0"]:
        raise fault(others[0], f"{name} names stage {others[0]}, and the only stage is 0")
    return as_mapping(name, found.pop("0", None)) | found


def _sampling_defaults(name: str, value: Any) -> dict[str, Any]:
    return {"default_sampling_params": _only_stage(name, value)}


def _sampling_default(name: str, value: Any) -> dict[str, Any]:
    return {"default_sampling_params": {str(name): value}}


def _quantization(name: str, value: Any) -> dict[str, Any]:
    is_name = isinstance(value, str) and not value.lstrip().startswith("{")
    options = {"method": value} if is_name else as_mapping(name, value)
    if options and options.keys().isdisjoint({"method", "quant_method", "activation_scheme", "gguf_model"}):
        return _quantization_by_component(name, options)
    return _quantization_of("transformer", name, options)


def _quantization_by_component(name: str, components: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for component, value in components.items():
        if value is None:
            continue
        options = {"method": value} if isinstance(value, str) else as_mapping(component, value)
        own = _quantization_of(component, name, options)
        if component != "transformer" and str(own.pop("quantization", "none")).lower() != "none":
            raise fault(name, f"{name}: only the transformer is quantized as it loads (got {component!r:.60})")
        settings = overlay(settings, own)
    return settings


def _quantization_of(component: str, name: str, options: dict[str, Any]) -> dict[str, Any]:
    method = options.pop("method", None) or options.pop("quant_method", None)
    if options.get("activation_scheme") == "dynamic":
        del options["activation_scheme"]
    settings: dict[str, Any] = {}
    if "gguf_model" in options:
        if str(method).lower() != "gguf":
            raise fault(name, f"{name}: gguf_model needs the method gguf (got {method!r:.60})")
        if (file := options.pop("gguf_model")) is None:
            raise fault(name, f"{name}: gguf_model has no value; give a file, REPO/FILE or REPO:Q4_K_M")
        settings["component_weights_paths"] = {str(component): file}
    if str(method).lower() in STORED_FORMATS:
        settings["stored_formats"] = {str(component): str(method).lower()}
        options = {key: value for key, value in options.items() if key not in _STORED_OPTIONS}
    else:
        settings["quantization"] = method or "none"
    if options:
        raise fault(name, f"{name} takes only `method`, and with gguf `gguf_model` (got {next(iter(options))!r:.60})")
    return settings


def _quantization_method(name: str, value: Any) -> dict[str, Any]:
    return _quantization(name, value) if value and isinstance(value, str | Mapping) else {"quantization": value}


def paths_by_component(name: str, value: Any) -> dict[str, Any]:
    paths = {key.replace("-", "_"): path for key, path in as_mapping(name, value).items()}
    if unset := [key for key, path in paths.items() if path is None]:
        raise fault(name, f"{name}: {unset[0]!r:.60} has no value; give a path, or none to run without that component")
    return paths


def _paths(name: str, value: Any) -> dict[str, Any]:
    return {"component_paths" if name == "model_paths" else str(name): paths_by_component(name, value)}


def _one_path(name: str, value: Any) -> dict[str, Any]:
    return {"component_paths": {name.removesuffix("_path"): value}}


def _gguf_model(name: str, value: Any) -> dict[str, Any]:
    return _quantization_of("transformer", name, {"method": "gguf", "gguf_model": value})


def _load_format(name: str, value: Any) -> dict[str, Any]:
    if value == "dummy":
        return {"diffusion_load_format": value}
    if value not in ("auto", "hf", "safetensors", "gguf"):  # which the files themselves say
        raise fault(name, f"{name} cannot be {value!r:.60}: safetensors and GGUF files are read as they are; use auto")
    return {}


def _offload(name: str, value: Any) -> dict[str, Any]:
    options = as_mapping(name, value)
    mode = str(options.pop("mode", None))
    components = options.pop("components", None) or []
    if mode not in _OFFLOAD_MODES or options:
        wrong = next(iter(options), mode)
        raise fault(name, f"{name} takes `mode`, module or layer, and `components` (got {wrong!r:.60})")
    if not isinstance(components, list) or any(part not in ("dit", "text_encoder") for part in components):
        raise fault(name, f"{name}: components may list dit and text_encoder (got {components!r:.60})")
    return {switch: each == mode for each, switch in _OFFLOAD_MODES.items()}


TRANSLATED: dict[str, Callable[[str, Any], dict[str, Any]]] = {
    "default_sampling_params": _sampling_defaults,
    "diffusers_call_kwargs": _sampling_defaults,
    "flow_shift": _sampling_default,
    "boundary_ratio": _sampling_default,
    **dict.fromkeys(BY_COMPONENT, _paths),
    "transformer_path": _one_path,
    "vae_path": _one_path,
    "gguf_model": _gguf_model,
    "quantization": _quantization_method,
    "quantization_config": _quantization,
    "diffusion_quantization_config": _quantization,
    "diffusion_offload_config": _offload,
    "load_format": _load_format,
}
_NESTED = ("parallel_config", "stage_overrides")  # mappings of further settings
OTHER_NAMES = (*RENAMED, *TRANSLATED, *FIXED, *IDLE_VALUES, "stage_overrides", "init_timeout")


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Both mappings as one. The upper value wins, key by key even within a mapping such as `env`.

    The upper key is kept too, since it holds its line.
    """
    merged = {key: value for key, value in under.items() if key not in over}
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = under[key] | value if both else value
    return merged


def translate(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """One flat mapping of the `known` settings. None means omitted."""
    plain = dict(given)
    weaker = _take_nested(plain, "parallel_config", known)
    stronger = _take_nested(plain, "stage_overrides", known)
    settings: dict[str, Any] = {}
    if (overall := plain.pop("init_timeout", None)) is not None:  # yields to the stage's own, as there is one stage
        weaker["startup_timeout"] = overall
    for name, value in _pairs(plain, known):
        if name in settings:
            _refuse_two_values(name, settings[name], value)
        settings = overlay(settings, {name: value})
    return overlay(overlay(weaker, settings), stronger)


def _take_nested(given: dict[str, Any], name: str, known: Collection[str]) -> dict[str, Any]:
    """Removes a mapping of further settings from `given`, and returns it translated."""
    key = next((key for key in given if key.replace("-", "_") == name), name)
    nested = given.pop(key, None)
    if nested is None:
        return {}
    if isinstance(nested, DiffusionParallelConfig):
        nested = asdict(nested) | {"sequence_parallel_size": None}
    return translate(_only_stage(key, nested), known)


def _refuse_two_values(name: str, first: Any, second: Any) -> None:
    if not isinstance(second, dict) and str(first) != str(second):
        values = "" if name in SECRETS else f", as {first!r:.60} and as {second!r:.60}"
        raise fault(name, f"{name} is given twice{values}")
    if name in BY_COMPONENT:
        for component in first.keys() & second.keys():
            _refuse_two_values(placed(f"{name}.{component}", name), first[component], second[component])


def _pairs(given: Mapping[str, Any], known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each setting under the engine's name for it. One of vLLM-Omni's may give several, or none."""
    for key, value in given.items():
        spelt, _, component = key.replace("-", "_").partition(".")
        if component and spelt in BY_COMPONENT:  # as the flag is written
            value = {component: value}
        elif component:
            spelt = f"{spelt}.{component}"
        name = placed(RENAMED.get(spelt, spelt), key if isinstance(key, Text) else value)
        if name in TRANSLATED:
            if value is not None:
                yield from ((placed(ours, name), item) for ours, item in TRANSLATED[name](name, value).items())
        elif name in known:
            if value is not None:
                yield name, value
        elif name in FIXED:
            if value is not None and str(value) != FIXED[name]:
                raise fault(name, f"{name} can only be {FIXED[name]} (got {value!r:.60})")
        elif name not in (*IDLE_SWITCHES, *IDLE_VALUES):
            _refuse(key, value, known)


def _refuse(key: str, value: Any, known: Collection[str]) -> None:
    """Raises for an unknown setting, unless it asks for nothing."""
    advice = advice_for(key)
    # Scripts pass many a None. In a file, an unknown key with no value is a slip.
    is_omitted = value is None and not isinstance(key, Text)
    is_scripts_default = not isinstance(key, Text) and (key, value) in _SCRIPT_DEFAULTS
    if is_omitted or is_scripts_default or turns_off(key, value) or (advice and str(value).lower() == "none"):
        return
    hint = f"; {advice}" if advice else nearest(key, [*known, *OTHER_NAMES, *IDLE_SWITCHES, *_NESTED])
    raise fault(key, f"{key!r:.80} is not a supported setting{hint or supported(known)}")
