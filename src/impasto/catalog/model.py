"""Finds a model by name, and checks it and its layout before any weight is loaded."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from impasto.catalog import hub
from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.catalog.families import DEMO, FAMILIES, FamilySpec
from impasto.config.engine import EngineConfig
from impasto.config.parallel import DiffusionParallelConfig
from impasto.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
_WEIGHTED = ("transformer", "text_encoder", "vae")  # and their numbered siblings
_REQUIRED = (*_WEIGHTED, "tokenizer", "scheduler")
_SMALL_FILES = ("json", "txt", "model", "jinja")


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family: FamilySpec
    card: dict[str, Any]
    token_side: int
    parameters: int  # 0 if the weights are not read


def open_model(config: EngineConfig) -> Model:
    """Downloads in three rounds, so that a wrong model or layout is refused before the large files are fetched."""
    name = config.model
    folder = DEMO_FOLDER if name == DEMO else Path(name).expanduser()
    remote = not folder.is_dir()
    if remote:
        folder = hub.download(name, config.revision, [INDEX])
    elif config.revision is not None:
        raise ConfigError(f"revision applies to a hub id, and {name!r} is a folder")
    checkpoint = Checkpoint(folder.absolute())
    family = _identify(name, checkpoint)
    components = checkpoint.components()
    if remote:
        hub.download(name, folder.name, [f"{part}/*.{kind}" for part in components for kind in _SMALL_FILES])

    try:
        token_side, heads = family.token_side(checkpoint), checkpoint.config("transformer")[family.heads_key]
    except KeyError as error:
        raise CheckpointError(f"the configs of {name!r} lack {error}, so it is not a {family.name} model") from None
    _check_layout(config.parallel_config, heads)

    weighted = [part for part in components if part.startswith(_WEIGHTED) and config.diffusion_load_format != "dummy"]
    if remote and weighted:
        logger.info("Fetching the weights of %s", name)
        hub.download(name, folder.name, [file for part in weighted for file in checkpoint.weight_names(part)])
    card = next((card for known, card in family.cards.items() if known.lower() == name.lower()), {})
    return Model(checkpoint, family, card, token_side, sum(map(checkpoint.count_parameters, weighted)))


def _identify(name: str, checkpoint: Checkpoint) -> FamilySpec:
    if not (checkpoint.folder / INDEX).is_file():
        raise CheckpointError(f"{name!r} has no {INDEX}, so it is not a checkpoint in the diffusers layout")
    pipeline = str(checkpoint.read(INDEX).get("_class_name"))
    if pipeline not in FAMILIES:
        raise CheckpointError(f"{name!r} is a {pipeline!r} checkpoint; the supported ones are {', '.join(FAMILIES)}")
    if missing := [part for part in _REQUIRED if part not in checkpoint.components()]:
        raise CheckpointError(f"the {INDEX} of {name!r} names no {missing[0]}")
    return FAMILIES[pipeline]


def _check_layout(layout: DiffusionParallelConfig, heads: int) -> None:
    if (tensor := layout.tensor_parallel_size) > heads:
        lower = max(size for size in range(1, heads + 1) if tensor % size == 0)
        raise ConfigError(
            f"tensor_parallel_size={tensor} is more than the model's {heads} attention heads. Use at most {heads};"
            f" or, on the same devices, tensor_parallel_size={lower} with"
            f" ring_degree={layout.ring_degree * tensor // lower}, or use_hsdp with hsdp_shard_size={layout.world_size}"
        )
