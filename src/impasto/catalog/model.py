"""Finds a model by name, and checks it and its layout before any weight is loaded."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from impasto.catalog import hub
from impasto.catalog.cards import NO_CARD, choose_card
from impasto.catalog.checkpoint import BY_NOISE, CONTROLNET, DENOISERS, INDEX, Checkpoint
from impasto.catalog.component_folders import component_in, refuse_wrong_folders
from impasto.catalog.components import with_needed_components
from impasto.catalog.controlnet import NONE, family_of, with_controlnet
from impasto.catalog.families import DEMO, FamilySpec
from impasto.catalog.headers import is_gguf, refuse_unreadable_format
from impasto.catalog.hub_access import with_configured_hub
from impasto.catalog.lora import Lora, lora_at, startup_loras
from impasto.catalog.modular_index import INDEXES
from impasto.catalog.other_models import warn_of_other_models
from impasto.catalog.pipeline import LACKS, card_of, settings_of
from impasto.catalog.pipeline_calls import blocks_named, describe_pipeline, with_calls
from impasto.catalog.pipeline_files import with_stock_files_examined, with_stock_replacements
from impasto.catalog.registry import installed
from impasto.catalog.replacements import with_files_examined, with_replacements
from impasto.catalog.settings_kinds import ClipSettings
from impasto.catalog.single_file import with_base_model, with_base_of_subfolder
from impasto.catalog.sources import cached_snapshot, is_cache_folder, names_a_file
from impasto.config.engine import PATH_SETTINGS, EngineConfig
from impasto.config.parallel import DiffusionParallelConfig
from impasto.errors import CheckpointError, ConfigError, RequestError

logger = logging.getLogger(__name__)

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
_PLAIN_DTYPES = {"F64", "F32", "F16", "BF16", "I64"}
_FOR_FAMILIES = (
    *("max_num_seqs", "max_num_batched_tokens", "diffusion_load_format", "cache_backend", "elastic"),
    *("model_card", "controlnet", "encoder_devices", "decoder_devices"),
)


@dataclass(frozen=True)
class Model:
    """A checkpoint that can be served, with its family and its defaults."""

    checkpoint: Checkpoint
    family: FamilySpec
    card: dict[str, Any]
    token_side: int
    parameters: int  # 0 if the weights are not read
    loras: tuple[Lora, ...] = ()  # merged into the weights
    stored_bytes: int = 0  # of the tensors that its components own; 0 if the weights are not read
    card_id: str | None = None  # the released model whose card gives its defaults
    own_loras: tuple[Lora, ...] = ()  # the checkpoint's `adapters`; none if the weights are not read

    @property
    def makes_video(self) -> bool:
        return issubclass(self.family.settings, ClipSettings)

    @property
    def has_family(self) -> bool:
        """Whether one of Impasto's families runs it. If not, its stock pipeline does."""
        return bool(self.family.implementation)

    @property
    def has_controlnet(self) -> bool:
        """Whether its family runs it with a ControlNet."""
        return CONTROLNET in self.checkpoint.replaced

    @property
    def why_no_loras(self) -> str | None:
        """Why it can take no adapter, or None if it can."""
        return None if self.checkpoint.has_index else f"{self.family.pipeline!r:.80} is not in the diffusers layout"


@with_configured_hub
def open_model(config: EngineConfig, weights: bool = True) -> Model:
    """The model that the settings name, checked and downloaded.

    Its index comes first, then its configs, then its weights, so that a mistake shows before the large files.
    """
    installed().warn_of_faults()
    config = with_base_model(config) if names_a_file(config.model) else with_base_of_subfolder(config)
    checkpoint = _find_checkpoint(config).with_configs()
    pipeline = checkpoint.pipeline
    family = None if config.diffusion_load_format == "diffusers" else family_of(checkpoint, config)
    if config.model_class_name not in (None, pipeline, *(family.recipes if family else ())):
        raise ConfigError(f"model_class_name is {config.model_class_name!r}, but the checkpoint is a {pipeline!r:.80}")
    model = _open_family(config, checkpoint, family) if family else _open_pipeline(config, checkpoint, pipeline)
    for setting in ("lora_path", "lora_dir", "lora_modules", "enable_lora"):
        if getattr(config, setting) and model.why_no_loras:
            raise ConfigError(f"{model.why_no_loras}, so {setting} cannot apply")
    model = replace(model, loras=startup_loras(config, model.checkpoint))
    reads_weights = weights and config.diffusion_load_format != "dummy"
    if model.checkpoint.replaced and not model.has_family:
        model = replace(model, checkpoint=with_stock_files_examined(model.checkpoint, download=reads_weights))
    elif model.checkpoint.replaced:
        model = replace(model, checkpoint=with_files_examined(model.checkpoint, model.family, download=reads_weights))
        warn_of_other_models(model.checkpoint, model.family)
    if model.has_family:
        checkpoint, family = with_controlnet(model.checkpoint, model.family, config)
        model = _with_card(replace(model, checkpoint=checkpoint, family=family), config)
    return _with_weights(model, config) if reads_weights else model


def reopen_model(model: Model, config: EngineConfig) -> Model:
    """The same model on another machine: the same commits from the hub, and the same local paths."""
    checkpoint = model.checkpoint
    folders = {name: each.folder.pinned for name, each in checkpoint.replaced.items() if each.folder}
    weights = {name: each.weights.pinned for name, each in checkpoint.replaced.items() if each.weights}
    controlnet = None  # a stock pipeline's is a component like any other
    if model.has_family:
        folders.pop(CONTROLNET, None)
        controlnet = weights.pop(CONTROLNET, NONE)
    folders |= {name: source.pinned for name, source in checkpoint.adapters.items()}
    absent = {name: path for name, path in config.component_paths.items() if name in checkpoint.left_out}
    pinned = dict(
        model=checkpoint.repo or (DEMO if config.model == DEMO else str(checkpoint.folder)),
        revision=checkpoint.folder.name if checkpoint.repo else None,
        model_card=(model.card_id or NO_CARD) if model.has_family else None,
        transformer_weights_path=None,
        component_paths=folders | absent,
        component_weights_paths=weights,
        controlnet=controlnet,
    )
    reopened = open_model(config.model_copy(update=pinned))
    return replace(reopened, checkpoint=replace(reopened.checkpoint, distilled=checkpoint.distilled))


def _with_card(model: Model, config: EngineConfig) -> Model:
    checkpoint = model.checkpoint
    card_id = choose_card(checkpoint, model.family, config)
    card = model.family.cards[card_id] if card_id else {}
    if not set(BY_NOISE) <= set(checkpoint.components()):  # a lone transformer keeps one scale, unless asked
        card = {name: value for name, value in card.items() if name != "guidance_scale_2"}
    of_configs = model.family.checkpoint_defaults(checkpoint) if model.family.checkpoint_defaults else {}
    is_overruled = config.model_card or checkpoint.denoiser in checkpoint.replaced
    card = of_configs | card if is_overruled else card | of_configs
    card |= model.family.recipes.get(config.model_class_name or "", {})
    release = model.family.releases.get(card_id or NO_CARD)
    if release and is_overruled:
        checkpoint = replace(checkpoint, distilled=release.distilled)  # the index speaks of other weights
    return replace(model, checkpoint=checkpoint, card=card | checkpoint.defaults(), card_id=card_id)


def _with_weights(model: Model, config: EngineConfig) -> Model:
    checkpoint = model.checkpoint
    weighted = checkpoint.weighted_components()
    if model.has_family:
        _refuse_unreadable_formats(checkpoint, by_keys=False)
    for component, replacement in checkpoint.replaced.items():
        logger.info("The %s comes from %r", component, str(replacement))
    if checkpoint.repo:
        logger.info("Fetching the weights of %s", checkpoint.repo)
    checkpoint.fetch_weights(weighted)
    if model.has_family:
        _refuse_unreadable_formats(checkpoint, by_keys=True)
    _check_stored_formats(checkpoint, config)
    return replace(
        model,
        parameters=sum(map(checkpoint.count_parameters, weighted)),
        stored_bytes=sum(map(checkpoint.count_bytes, weighted)),
        own_loras=tuple(_own_lora(checkpoint, name) for name in checkpoint.adapters),
    )


def _own_lora(checkpoint: Checkpoint, name: str) -> Lora:
    source = checkpoint.adapters[name]
    logger.info("The %s comes from %r", name, str(source))
    source.fetch([source])
    try:
        return lora_at(source.path, str(source), checkpoint)
    except RequestError as error:
        raise CheckpointError(f"for the {name}, {error}") from None


def _refuse_unreadable_formats(checkpoint: Checkpoint, by_keys: bool) -> None:
    for component in checkpoint.weighted_components():
        where = str(checkpoint.replaced.get(component) or checkpoint.path(component))
        keys = checkpoint.tensors(component) if by_keys else {}
        refuse_unreadable_format(where, checkpoint.config(component).get("quantization_config"), keys)


def _check_stored_formats(checkpoint: Checkpoint, config: EngineConfig) -> None:
    """Refuses a method that only says how weights are stored, where they are not, since it would shrink nothing."""
    for component, method in config.stored_formats.items():
        if component not in checkpoint.weighted_components():
            raise ConfigError(f"the quantization {method} is for the {component!r:.80}, and this model has none")
        if method == "gguf":
            is_stored_so = all(map(is_gguf, checkpoint.weight_files(component)))
        else:
            dtypes = {entry.dtype for entry in checkpoint.tensors(component).values()}
            is_stored_so = bool(dtypes - _PLAIN_DTYPES or checkpoint.config(component).get("quantization_config"))
        if not is_stored_so:
            raise ConfigError(
                f"the quantization {method} says how weights are stored, and the {component} is not stored so;"
                " name such a file with transformer_weights_path, or quantize as it loads with int8 or fp8"
            )


def _find_checkpoint(config: EngineConfig) -> Checkpoint:
    name = config.model
    folder = DEMO_FOLDER if name == DEMO else Path(name).expanduser()
    repo = None if folder.is_dir() else name
    if repo:
        folder = hub.download(repo, config.revision, list(INDEXES))
    elif is_cache_folder(folder):
        folder = cached_snapshot(folder, config.revision)
    elif config.revision is not None:
        raise ConfigError(f"revision applies to a hub id, and {name!r} is a folder")
    if (checkpoint := Checkpoint(folder.absolute(), repo)).is_there():
        return checkpoint
    for family in installed().families.values():
        if family.checkpoint and (checkpoint := family.checkpoint(folder.absolute(), repo)).is_there():
            return checkpoint
    if repo is None and (component := component_in(folder.absolute())):
        raise CheckpointError(
            f"{name!r} has no {INDEX}, and holds only a model's {component}; name the whole model, as in"
            f" `impasto serve BASE --component-paths.{component} FOLDER`"
        )
    raise CheckpointError(f"{name!r} has no {INDEX}, so it is not a checkpoint in the diffusers layout")


def _open_family(config: EngineConfig, checkpoint: Checkpoint, family: FamilySpec) -> Model:
    name = config.model
    layout = config.parallel_config
    if checkpoint.has_index:
        implied = {part: own for part, own in family.implied.items() if part not in checkpoint.components()}
        checkpoint = replace(checkpoint, implied=implied)
        checkpoint = with_needed_components(with_replacements(checkpoint, family, config), family, name)
        refuse_wrong_folders(checkpoint, family)
        if family.with_extras:
            checkpoint = family.with_extras(checkpoint, config)
    elif given := [setting for setting in PATH_SETTINGS if getattr(config, setting)]:
        raise ConfigError(f"{family.pipeline!r:.80} is not in the diffusers layout, so {given[0]} cannot apply")
    try:
        token_side = family.token_side(checkpoint)
        heads = checkpoint.config("transformer")[family.heads_key]
    except KeyError as error:
        own = [each.folder for part, each in checkpoint.replaced.items() if each.folder and part in ("vae", *DENOISERS)]
        where = " with ".join(repr(str(each)) for each in (name, *own))
        raise CheckpointError(f"the configs of {where} lack {error}, so it is not a {family.name} model") from None
    if layout.enable_expert_parallel and not family.has_experts:
        raise ConfigError(f"enable_expert_parallel needs a model with experts, and {family.name} has none")
    _check_layout(layout, heads)
    return Model(checkpoint, family, {}, token_side, parameters=0)


def _open_pipeline(config: EngineConfig, checkpoint: Checkpoint, pipeline: str) -> Model:
    """A model that has no family, and so runs as its stock pipeline."""
    if (layout := config.parallel_config) != DiffusionParallelConfig():
        raise ConfigError(
            f"{pipeline!r:.80} runs as its stock pipeline, on one device, so {layout.describe()} cannot apply."
            f" Use num_replicas={layout.world_size * config.num_replicas} instead"
        )
    for name in _FOR_FAMILIES:
        value = getattr(config, name)
        is_so_already = str(value) in ("1", "diffusers")  # one picture a step, or the stock pipeline itself
        if value != EngineConfig.model_fields[name].default and not is_so_already:
            raise ConfigError(f"{pipeline!r:.80} runs as its stock pipeline, so {name} cannot apply")
    if not checkpoint.has_index:
        raise ConfigError(f"{pipeline!r:.80} is not in the diffusers layout, so it has no stock pipeline to run as")
    checkpoint = with_stock_replacements(checkpoint, config)
    checkpoint = with_calls(checkpoint, describe_pipeline(config.model, pipeline, blocks_named(checkpoint)))
    call = checkpoint.calls[pipeline]
    logger.warning("%s runs as its stock pipeline, one request at a time: without %s", pipeline, LACKS)
    family = FamilySpec(name=pipeline, pipeline=pipeline, implementation="", settings=settings_of(call))
    return Model(checkpoint, family, card_of(call), 1, parameters=0)


def _check_layout(layout: DiffusionParallelConfig, heads: int) -> None:
    if (tensor := layout.tensor_parallel_size) > heads:
        lower = max(size for size in range(1, heads + 1) if tensor % size == 0)
        sharding = "" if layout.enable_expert_parallel else f", or use_hsdp with hsdp_shard_size={layout.world_size}"
        raise ConfigError(
            f"tensor_parallel_size={tensor} is more than the model's {heads} attention heads. Use at most {heads};"
            f" or, on the same devices, tensor_parallel_size={lower} with"
            f" ring_degree={layout.ring_degree * tensor // lower}{sharding}"
        )
