"""The engine's settings. One name serves as flag, stage-file key and keyword argument."""

import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from impasto.config.lora_modules import LoraModule, with_distinct_names
from impasto.config.parallel import DiffusionParallelConfig
from impasto.config.paths import absolute
from impasto.config.profiler import ProfilerConfig
from impasto.config.stages import GroupSpec, Stage
from impasto.config.step_cache import CacheBackend, StepCacheConfig

Policy = Literal["least-work", "round-robin", "least-queue-length", "random"]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_POLICY_ALIASES = {"fcfs": "fifo", "priority": "deadline"}  # vLLM's
AttentionBackend = Literal["auto", "TORCH_SDPA", "CUDNN_ATTN", "FLASH_ATTN", "EFFICIENT_ATTN", "SAGE_ATTN"]
_BACKEND_ALIASES = {"AUTO": "auto", "SDPA": "TORCH_SDPA"}


def _absolute(path: Any) -> str:
    """An absolute path. An empty one, as from an unset variable, would mean the working directory."""
    if not isinstance(path, str | os.PathLike) or not path:
        raise ValueError("must be a path")
    return absolute(path)


def _path_text(path: Any) -> str:
    is_number = type(path) is int  # a dotted flag reads a folder named 2512 as JSON
    if not (isinstance(path, str | os.PathLike) or is_number) or not str(path).strip():
        raise ValueError("must be a path, REPO/FILE or REPO:Q4_K_M")
    return str(path)


LocalPath = Annotated[str, BeforeValidator(_absolute)]
LocalOrHubPath = Annotated[str, BeforeValidator(_path_text)]
PATH_SETTINGS = ("transformer_weights_path", "component_paths", "component_weights_paths")


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    model: str = Field(default="demo", min_length=1)
    revision: str | None = Field(default=None, description="the branch, tag or commit of a Hugging Face model")
    download_dir: LocalPath | None = Field(
        default=None, description="where Hugging Face models are kept; by default its own cache"
    )
    hf_token: SecretStr | None = Field(
        default=None,
        description="for gated and private Hugging Face models; by default HF_TOKEN, or that of `hf auth login`",
    )
    transformer_weights_path: LocalOrHubPath | None = Field(
        default=None,
        description="your own transformer, as .safetensors or .gguf: local, REPO/FILE or REPO:Q4_K_M",
    )
    component_paths: dict[str, LocalOrHubPath] = Field(
        default={},
        description="as --component-paths.NAME PATH: a folder or a file in place of a part such as vae, or none",
    )
    component_weights_paths: dict[str, LocalOrHubPath] = Field(
        default={}, description="as --component-weights-paths.NAME PATH: other weights for a part, with the same config"
    )
    controlnet: LocalOrHubPath | None = Field(
        default=None, description="a ControlNet to load: a folder, a Hugging Face id or one .safetensors file; or none"
    )
    model_card: str | None = Field(
        default=None,
        description="use the size, steps and guidance of this id in `impasto models`, or none; by default inferred",
    )
    model_class_name: str | None = Field(
        default=None, description="refuse a checkpoint of any other pipeline class; or choose one of LTX-2's recipes"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        default="auto",
        description="the number format; auto is bfloat16 on a GPU that has it, and otherwise mostly float32",
    )
    diffusion_load_format: Literal["default", "diffusers", "dummy"] = Field(
        default="default",
        description="diffusers runs that library's own pipeline, without batching; dummy draws random weights",
    )
    num_weight_load_threads: PositiveInt = Field(default=4, description="threads that read the weights for each device")
    disable_multithread_weight_load: bool = Field(default=False, description="read weights in one thread")
    num_replicas: PositiveInt = Field(
        default=1, description="run this many copies of the model, each on its own devices, for more requests a minute"
    )
    max_replicas: PositiveInt | None = Field(
        default=None,
        description="most replicas after resizing, with devices set aside for all; by default num_replicas",
    )
    min_replicas: PositiveInt | None = Field(
        default=None, description="if given, the replica count follows the queue, from this up to max_replicas"
    )
    scale_up_delay: Seconds = Field(default=5, description="seconds in the queue after which a replica is added")
    scale_down_delay: Seconds = Field(default=300, description="idle seconds after which a replica leaves")
    distributed_executor_backend: Literal["mp", "ray"] = Field(
        default="mp", description="run the model on this machine (mp), or on the machines of a Ray cluster"
    )
    ray_address: str | None = Field(default=None, description="the Ray cluster to join, such as auto or HOST:6379")
    devices: tuple[int, ...] | None = Field(
        default=None, description="the ids of the devices to use, such as 0,1,2,3; by default the first ones"
    )
    encoder_devices: tuple[int, ...] = Field(
        default=(), description="device ids that encode prompts and inputs for all replicas, which then hold no encoder"
    )
    decoder_devices: tuple[int, ...] = Field(
        default=(), description="device ids that turn all replicas' results into pixels, so that those hold no decoder"
    )
    omni_lb_policy: Policy = Field(default="least-work", description="how the replica for a request is chosen")
    scheduling_policy: Literal["deadline", "fifo"] = Field(
        default="deadline", description="deadline lets urgent and short work overtake; fifo keeps the order of arrival"
    )
    max_paused_requests: NonNegativeInt = Field(
        default=8, description="most half-made pictures that a replica sets aside for more urgent ones"
    )
    elastic: bool = Field(
        default=False,
        description="let idle replicas of one device each help with a running request, which then ends sooner",
    )
    snapshot_interval: float = Field(
        default=30,
        ge=0,
        allow_inf_nan=False,
        description="save a request's progress this often, so that a crash loses no more; 0 is never",
    )
    max_num_seqs: PositiveInt = Field(default=64, description="most pictures that are denoised together")
    max_num_batched_tokens: PositiveInt | None = Field(
        default=None,
        description="most tokens (patches of pictures) in one step; by default what memory holds, up to 32768 per GPU",
    )
    max_queued_requests: PositiveInt = Field(default=1024, description="most open requests, waiting or running")
    max_queued_bytes: ByteSize = Field(
        default=ByteSize(4 * 2**30), gt=0, description="most bytes of inputs that open requests hold, such as 4GiB"
    )
    request_timeout: Seconds | None = Field(
        default=None, description="seconds after which an accepted request fails; by default never"
    )
    watchdog_timeout: float = Field(
        default=60,
        ge=0,
        allow_inf_nan=False,
        description="seconds that a step may overrun before its replica is restarted; 0 is never",
    )
    probe_timeout: float = Field(
        default=5,
        gt=0,
        allow_inf_nan=False,
        description="seconds that a device's process may take to answer while idle, or may stay stopped",
    )
    startup_timeout: Seconds = Field(default=3600, description="seconds that a replica may take to load and compile")
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="share of a GPU's memory that weights and a batch may fill"
    )
    enforce_eager: bool = Field(
        default=False, description="start sooner and run slower: do not compile, and capture no CUDA graphs"
    )
    diffusion_attention_backend: AttentionBackend = Field(
        default="auto", description="the transformer's attention kernel on a GPU; auto takes the fastest exact one"
    )
    enable_prompt_embed_cache: bool = Field(default=True, description="do not encode a recent prompt again")
    cache_backend: CacheBackend = Field(
        default="none",
        description="skip steps that change little, which is faster but changes the picture; all names are one cache",
    )
    cache_config: StepCacheConfig = Field(
        default=StepCacheConfig(), description="settings of --cache-backend, such as threshold; a higher one skips more"
    )
    quantization: Literal["int8", "fp8"] | None = Field(
        default=None,
        description="save memory by running the transformer in eight bits, which changes the picture a little",
    )
    lora_path: tuple[LocalPath, ...] = Field(default=(), description="LoRA files or folders to merge into the weights")
    lora_scale: tuple[Annotated[float, Field(allow_inf_nan=False)], ...] = Field(
        default=(), description="strength of every --lora-path, or one for each; by default 1"
    )
    lora_backend: Literal["peft", "distill"] = Field(
        default="peft", description="with distill, two paths go to Wan 2.2's two transformers in turn"
    )
    lora_dir: LocalPath | None = Field(default=None, description="the folder of the LoRAs that requests may name")
    lora_modules: Annotated[tuple[LoraModule, ...], AfterValidator(with_distinct_names)] = Field(
        default=(), description="further LoRAs that requests may name, each as NAME=PATH or a JSON object"
    )
    enable_lora: bool = Field(default=False, description="prepare for requests' LoRAs, as --lora-dir does too")
    max_loras: PositiveInt | None = Field(default=None, description="most different LoRAs in one step")
    max_cpu_loras: PositiveInt | None = Field(
        default=None, description="LoRAs that stay loaded besides the pinned ones; by default 8, or --max-loras if more"
    )
    max_lora_rank: PositiveInt | None = Field(default=None, description="highest rank of a request's LoRA")
    enable_cpu_offload: bool = Field(
        default=False,
        description="save memory: keep on the GPU only the part that is running, the text encoder or the transformer",
    )
    offload_modulation: bool = Field(
        default=True, description="on a GPU, keep Qwen-Image's seldom needed modulation weights in the host's memory"
    )
    enable_layerwise_offload: bool = Field(
        default=False, description="save the most memory: keep on the GPU only the layer that is running, and the next"
    )
    enable_sleep_mode: bool = Field(default=False, description="allow the weights to leave the GPU while idle")
    profiler_config: ProfilerConfig = Field(
        default=ProfilerConfig(), description="JSON object with profiler and torch_profiler_dir; allows profiling"
    )
    vae_use_tiling: bool = Field(default=False, description="decode a large picture in blended tiles, to save memory")
    max_generated_image_size: PositiveInt = Field(
        default=7680 * 4320, description="most pixels in one picture or frame"
    )
    max_request_memory: ByteSize | None = Field(
        default=None,
        ge=0,
        description="most memory that a request is expected to need on a device, such as 40GiB; by default what is"
        " free, and 0 is no limit",
    )
    max_step_seconds: float = Field(
        default=3600, ge=0, allow_inf_nan=False, description="longest that one step is expected to take; 0 is no limit"
    )
    default_sampling_params: dict[str, Any] = Field(
        default={}, description="defaults for what a request leaves out, such as num_inference_steps"
    )
    omni: bool = Field(
        default=False,
        description="ignore, with a warning, those of a request's settings that vLLM-Omni would drop",
    )
    strict_settings: bool | None = Field(
        default=None, description="refuse a request that has such settings; by default on, unless --omni is given"
    )
    seed: int | None = None  # of the seeds that requests without one get; only `serve` has it as a flag
    env: dict[str, str] = {}
    served_as: str | None = None  # on a server of several models, its name for messages about its workers
    stored_formats: dict[str, str] = {}  # by component, how vLLM-Omni's quantization setting says that it is stored
    parallel_config: DiffusionParallelConfig = DiffusionParallelConfig()

    @field_validator("model", mode="before")
    @classmethod
    def _path_as_text(cls, model: Any) -> Any:
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    @field_validator("hf_token", mode="before")
    @classmethod
    def _token_text(cls, token: Any) -> str | None:
        """True asks for the stored token, as in vLLM. What a header cannot hold would be quoted by the client."""
        text = token.get_secret_value() if isinstance(token, SecretStr) else token
        if text is None or str(text).lower() == "true":
            return None
        if not isinstance(text, str) or not re.fullmatch(r"[!-.0-~]+", text.strip()):
            raise ValueError("must be a token, of printable ASCII with no space or slash; put the model first")
        return str(text.strip())

    @field_validator("lora_path", "lora_scale", "lora_modules", mode="before")
    @classmethod
    def _one_or_more(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_name(cls, dtype: Any) -> str:
        name = str(dtype).lower().removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @field_validator("diffusion_attention_backend", mode="before")
    @classmethod
    def _backend_name(cls, backend: Any) -> str:
        name = str(backend).upper()
        return _BACKEND_ALIASES.get(name, name)

    @field_validator("quantization", mode="before")
    @classmethod
    def _quantization_name(cls, method: Any) -> str | None:
        return None if (name := str(method).lower()) == "none" else name

    @field_validator("distributed_executor_backend", mode="before")
    @classmethod
    def _executor_name(cls, executor: Any) -> Any:
        return "mp" if executor in ("multi_process", "uni") else executor

    @field_validator("scheduling_policy", mode="before")
    @classmethod
    def _policy_name(cls, policy: Any) -> str:
        return _POLICY_ALIASES.get(str(policy), str(policy))

    @field_validator("devices", "encoder_devices", "decoder_devices", mode="before")
    @classmethod
    def _device_ids(cls, devices: Any) -> tuple[int, ...]:
        if devices in ([], ()):
            return ()
        text = ",".join(map(str, devices)) if isinstance(devices, list | tuple) else str(devices)
        parts = re.split(r"\s*,\s*|\s+", text.strip().removesuffix(","))
        if not all(part.isdecimal() for part in parts):
            raise ValueError("must be device ids such as 0,1,2,3")
        if any(part != str(int(part)) for part in parts):
            raise ValueError("has an id with a leading zero; put commas between ids, as in 0,1")
        ids = tuple(map(int, parts))
        if len(set(ids)) < len(ids):
            raise ValueError("names a device twice")
        return ids

    @field_validator("default_sampling_params", mode="before")
    @classmethod
    def _plain_values(cls, params: Any) -> Any:
        """Text from a file carries its line, which has no business in a request."""
        try:
            return json.loads(json.dumps(params))
        except (TypeError, ValueError):
            raise ValueError("must hold only what JSON can") from None

    @model_validator(mode="before")
    @classmethod
    def _start_at_the_minimum(cls, given: dict[str, Any]) -> dict[str, Any]:
        least = str(given.get("min_replicas"))
        return {"num_replicas": least} | given if least.isdecimal() and int(least) else given

    @model_validator(mode="after")
    def _check_replicas(self) -> "EngineConfig":
        each = self.parallel_config.world_size
        most = self.most_replicas
        if (self.min_replicas or 1) > most:
            raise ValueError(f"min_replicas {self.min_replicas} needs a max_replicas at least as large")
        if not (self.min_replicas or 1) <= self.num_replicas <= most:
            raise ValueError(f"num_replicas {self.num_replicas} must lie between min_replicas and max_replicas")
        if self.devices is not None and len(self.devices) != most * each:
            raise ValueError(
                f"devices lists {len(self.devices)}, but {'max' if self.max_replicas else 'num'}_replicas {most}"
                f" x {each} per replica needs exactly {most * each}"
                + ("; a pool's devices stay out of that list" if self.pool_devices else "")
            )
        if self.ray_address and self.distributed_executor_backend != "ray":
            raise ValueError("ray_address needs distributed_executor_backend ray")
        if self.devices is not None and self.distributed_executor_backend == "ray":
            raise ValueError("devices cannot apply on Ray, which assigns them; leave it out")
        return self

    @model_validator(mode="after")
    def _check_pools(self) -> "EngineConfig":
        layout = self.parallel_config
        if shared := sorted(set(self.pool_devices) & set(self.devices or ())):
            pool = "encoder_devices" if shared[0] in self.encoder_devices else "decoder_devices"
            raise ValueError(f"device {shared[0]} is in both devices and {pool}; a pool needs devices of its own")
        if self.encoder_devices and layout.text_encoder_tp_size > 1:
            raise ValueError("text_encoder_tp_size cannot apply with encoder_devices: each holds a whole encoder")
        if self.decoder_devices and layout.vae_patch_parallel_size > 1:
            raise ValueError("vae_patch_parallel_size cannot apply with decoder_devices: each decodes whole pictures")
        return self

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.num_replicas

    @property
    def expects_loras(self) -> bool:
        """Whether the workers prepare at their start for requests with adapters."""
        return bool(self.enable_lora or self.lora_dir or self.lora_modules)

    @property
    def kept_loras(self) -> int:
        return self.max_cpu_loras or max(8, self.max_loras or 0)

    @model_validator(mode="after")
    def _refuse_pairs(self) -> "EngineConfig":
        if self.cache_backend == "none" and self.cache_config != StepCacheConfig():
            raise ValueError("cache_config needs a cache_backend")
        if not self.lora_path and self.lora_scale not in ((), (1,)):
            raise ValueError("lora_scale needs a lora_path; a request gives its own adapter's scale")
        if len(self.lora_scale) not in (0, 1, len(self.lora_path)):
            raise ValueError(f"lora_scale has {len(self.lora_scale)} values; give one, or one for each lora_path")
        if self.parallel_config.use_hsdp and (self.quantization or self.offloads):
            raise ValueError(
                f"{'quantization' if self.quantization else 'offload'} does not work with use_hsdp;"
                " tensor_parallel_size also shares out the weights, and does"
            )
        return self

    @model_validator(mode="after")
    def _check_elastic(self) -> "EngineConfig":
        needs = {
            "at least two replicas": self.most_replicas > 1,
            "replicas of one device each; it chooses the layout itself": self.parallel_config.world_size == 1,
            "workers on one machine, not on Ray": self.distributed_executor_backend == "mp",
            "the default omni_lb_policy, since its replicas share one queue": self.omni_lb_policy == "least-work",
        }
        if self.elastic and (unmet := [need for need, met in needs.items() if not met]):
            raise ValueError(f"elastic needs {unmet[0]}")
        return self

    @model_validator(mode="after")
    def _one_transformer_file(self) -> "EngineConfig":
        own = self.transformer_weights_path
        other = self.component_weights_paths.get("transformer")
        if own and other and own != other:
            raise ValueError(f"the weights of the transformer are given twice, as {own!r} and as {other!r}")
        return self

    @property
    def sets_aside(self) -> bool:
        """Whether every setting that vLLM-Omni would drop is set aside, and not refused."""
        return self.omni if self.strict_settings is None else not self.strict_settings

    @property
    def weights_paths(self) -> dict[str, str]:
        """By component, the weights that are given without a config."""
        own = {"transformer": self.transformer_weights_path} if self.transformer_weights_path else {}
        return self.component_weights_paths | own

    @property
    def replaced_components(self) -> list[str]:
        return sorted({*self.component_paths, *self.weights_paths})

    @property
    def weight_load_threads(self) -> int:
        return 1 if self.disable_multithread_weight_load else self.num_weight_load_threads

    @property
    def offloads(self) -> bool:
        return self.enable_cpu_offload or self.enable_layerwise_offload

    @property
    def pool_devices(self) -> tuple[int, ...]:
        """The devices of both pools. One that is in both has one worker, which serves the two stages."""
        return tuple(dict.fromkeys((*self.encoder_devices, *self.decoder_devices)))

    @property
    def device_count(self) -> int:
        """The devices of every replica that there can be, and of the pools."""
        return self.most_replicas * self.parallel_config.world_size + len(self.pool_devices)

    @property
    def replica_devices(self) -> list[tuple[int, ...]]:
        """The device list, cut into consecutive groups: one for each replica that there can be."""
        each = self.parallel_config.world_size
        unpooled = [device for device in range(self.device_count) if device not in self.pool_devices]
        devices = self.devices or tuple(unpooled[: self.most_replicas * each])
        return [devices[start : start + each] for start in range(0, len(devices), each)]

    @property
    def groups(self) -> list[GroupSpec]:
        """Every group of workers that there can be, by its index: the replicas, and then the pools' workers."""
        pools = {Stage.ENCODE: self.encoder_devices, Stage.DECODE: self.decoder_devices}
        unpooled = frozenset(stage for stage in Stage if not pools.get(stage))
        model = f" of {self.served_as!r}" if self.served_as else ""
        groups = [GroupSpec(f"replica {index}{model}", unpooled, ids) for index, ids in enumerate(self.replica_devices)]
        for device in self.pool_devices:
            stages = [stage for stage, ids in pools.items() if device in ids]
            role = " and ".join(f"{stage}r" for stage in stages)
            groups.append(GroupSpec(f"the {role} of device {device}{model}", frozenset(stages), (device,)))
        return groups
