"""Finds a model by name, and checks it and its layout before any weight is loaded."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from impasto.catalog import hub
from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.dreamid_checkpoint import DreamIdCheckpoint
from impasto.catalog.families import DEMO, FAMILIES, FamilySpec
from impasto.catalog.hunyuan_checkpoint import HunyuanCheckpoint
from impasto.catalog.lora import Lora, startup_loras
from impasto.catalog.pipeline import LACKS, ClipPipelineSettings, PipelineSettings, describe_pipeline
from impasto.config.engine import EngineConfig
from impasto.config.parallel import DiffusionParallelConfig
from impasto.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
_REQUIRED = ("transformer", "vae", "scheduler")
_UNUSED = ("prompt_enhancer", "duration_head")  # by any family
_FOR_FAMILIES = (
    *("max_num_seqs", "max_num_batched_tokens", "diffusion_load_format", "cache_backend", "quantization"),
    *("enable_cpu_offload", "enable_layerwise_offload", "enable_sleep_mode", "elastic"),
)


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family: FamilySpec
    card: dict[str, Any]
    token_side: int
    parameters: int  # 0 if the weights are not read
    loras: tuple[Lora, ...] = ()  # merged into the weights

    @property
    def has_family(self) -> bool:
        """If not, its stock pipeline runs it."""
        return bool(self.family.implementation)


def open_model(config: EngineConfig, weights: bool = True) -> Model:
    """Downloads in three rounds, so that a wrong model or layout is refused before the large files are fetched."""
    checkpoint = _find_checkpoint(config).with_configs()
    pipeline = checkpoint.pipeline
    if config.model_class_name not in (None, pipeline):
        raise ConfigError(f"model_class_name is {config.model_class_name!r}, but the checkpoint is a {pipeline!r:.80}")
    model = (_open_family if pipeline in FAMILIES else _open_pipeline)(config, checkpoint, pipeline)
    if (config.lora_path or config.lora_dir) and not (model.has_family and checkpoint.has_index):
        reason = "is not in the diffusers layout" if model.has_family else "runs as its stock pipeline"
        raise ConfigError(f"{pipeline!r:.80} {reason}, so lora_{'path' if config.lora_path else 'dir'} cannot apply")
    model = replace(model, loras=startup_loras(config, checkpoint))
    weighted = [part for part in checkpoint.weighted_components() if not (model.has_family and part in _UNUSED)]
    if not weights or config.diffusion_load_format == "dummy":
        return model
    if checkpoint.repo:
        logger.info("Fetching the weights of %s", checkpoint.repo)
    checkpoint.fetch_weights(weighted)
    return replace(model, parameters=sum(map(checkpoint.count_parameters, weighted)))


def _find_checkpoint(config: EngineConfig) -> Checkpoint:
    name = config.model
    folder = DEMO_FOLDER if name == DEMO else Path(name).expanduser()
    if repo := None if folder.is_dir() else name:
        folder = hub.download(repo, config.revision, [INDEX])
    elif config.revision is not None:
        raise ConfigError(f"revision applies to a hub id, and {name!r} is a folder")
    if (folder / INDEX).is_file():
        return Checkpoint(folder.absolute(), repo)
    for kind in (HunyuanCheckpoint, DreamIdCheckpoint):
        if (checkpoint := kind(folder.absolute(), repo)).is_there():
            return checkpoint
    raise CheckpointError(f"{name!r} has no {INDEX}, so it is not a checkpoint in the diffusers layout")


def _open_family(config: EngineConfig, checkpoint: Checkpoint, pipeline: str) -> Model:
    name, family, layout = config.model, FAMILIES[pipeline], config.parallel_config
    if missing := [part for part in (*_REQUIRED, *family.text, *family.parts) if part not in checkpoint.components()]:
        raise CheckpointError(f"the {INDEX} of {name!r} names no {missing[0]}")
    try:
        token_side, heads = family.token_side(checkpoint), checkpoint.config("transformer")[family.heads_key]
    except KeyError as error:
        raise CheckpointError(f"the configs of {name!r} lack {error}, so it is not a {family.name} model") from None
    if layout.enable_expert_parallel and not family.has_experts:
        raise ConfigError(f"enable_expert_parallel needs a model with experts, and {family.name} has none")
    _check_layout(layout, heads)
    card = next((card for known, card in family.cards.items() if known.lower() == name.lower()), {})
    return Model(checkpoint, family, card | checkpoint.defaults(), token_side, parameters=0)


def _open_pipeline(config: EngineConfig, checkpoint: Checkpoint, pipeline: str) -> Model:
    if (layout := config.parallel_config) != DiffusionParallelConfig():
        raise ConfigError(
            f"{pipeline!r:.80} runs as its stock pipeline, on one device, so {layout.describe()} cannot apply."
            f" Use num_replicas={layout.world_size * config.num_replicas} instead"
        )
    for name in _FOR_FAMILIES:
        if (value := getattr(config, name)) != EngineConfig.model_fields[name].default and str(value) != "1":
            raise ConfigError(f"{pipeline!r:.80} runs as its stock pipeline, so {name} cannot apply")
    call = describe_pipeline(config.model, pipeline)
    logger.warning("%s runs as its stock pipeline, one request at a time: without %s", pipeline, LACKS)
    settings = ClipPipelineSettings if "num_frames" in call else PipelineSettings
    # The engine counts steps, and names a clip's length before it is made.
    names = call.keys() & {"num_inference_steps", "num_frames", "fps"}
    card = {name: call[name]["default"] for name in names if call[name]["default"]}
    return Model(replace(checkpoint, call=call), FamilySpec(pipeline, "", settings, {}), card, 1, parameters=0)


def _check_layout(layout: DiffusionParallelConfig, heads: int) -> None:
    if (tensor := layout.tensor_parallel_size) > heads:
        lower = max(size for size in range(1, heads + 1) if tensor % size == 0)
        sharding = "" if layout.enable_expert_parallel else f", or use_hsdp with hsdp_shard_size={layout.world_size}"
        raise ConfigError(
            f"tensor_parallel_size={tensor} is more than the model's {heads} attention heads. Use at most {heads};"
            f" or, on the same devices, tensor_parallel_size={lower} with"
            f" ring_degree={layout.ring_degree * tensor // lower}{sharding}"
        )
