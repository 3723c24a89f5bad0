"""Finds the parts that only some runs of LTX-2 need, most of which no index names, and whether it is distilled."""

import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from impasto.catalog.checkpoint import INDEX, Checkpoint, Replacement
from impasto.catalog.headers import read_header
from impasto.catalog.releases import sounds_distilled, words_of
from impasto.catalog.replacements import locate
from impasto.catalog.sources import Source, find_source
from impasto.config.engine import EngineConfig
from impasto.errors import CheckpointError, ConfigError

UPSAMPLER = "latent_upsampler"
DISTILLED_LORA = "distilled_lora"
DURATION_HEAD = "duration_head"
DIFFUSION_DECODER = "diffusion_decoder"
NAMES = (UPSAMPLER, DISTILLED_LORA, DURATION_HEAD, DIFFUSION_DECODER)
MODULAR_2_5 = "LTX25ModularPipeline"

_CLASSES = {
    UPSAMPLER: "LTX2LatentUpsamplerModel",
    DURATION_HEAD: "LTX2DurationHead",
    DIFFUSION_DECODER: "LTX2VideoDiffusionDecoderModel",
}


class Recipe(NamedTuple):
    """What one of vLLM-Omni's pipeline classes runs."""

    two_stage: bool
    distilled: bool


RECIPES = {
    "LTX2TwoStagePipeline": Recipe(two_stage=True, distilled=False),
    "LTX2DistilledOneStagePipeline": Recipe(two_stage=False, distilled=True),
    "LTX2DistilledTwoStagePipeline": Recipe(two_stage=True, distilled=True),
    "LTX2DistilledPipeline": Recipe(two_stage=True, distilled=True),
}
# By version: the makers' files, as a repository and a name in it.
_MAKERS_FILES = {
    "2": {
        UPSAMPLER: ("Lightricks/LTX-2", "ltx-2-spatial-upscaler-x2-1.0.safetensors"),
        DISTILLED_LORA: ("Lightricks/LTX-2", "ltx-2-19b-distilled-lora-384.safetensors"),
    },
    "2.3": {
        UPSAMPLER: ("Lightricks/LTX-2.3", "ltx-2.3-spatial-upscaler-x2-1.1.safetensors"),
        DISTILLED_LORA: ("Lightricks/LTX-2.3", "ltx-2.3-22b-distilled-lora-384-1.1.safetensors"),
    },
    "2.5": {
        UPSAMPLER: (
            "Lightricks/LTX-2.5",
            "latent_upscale_models/ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0.safetensors",
        ),
        DISTILLED_LORA: ("Lightricks/LTX-2.5-Diffusers", "ltx-2.5-22b-distilled-lora-450-bf16.safetensors"),
    },
}


def with_extras(checkpoint: Checkpoint, config: EngineConfig) -> Checkpoint:
    """The checkpoint with the parts that the settings name, and with those that its recipe or its own files imply."""
    recipe = RECIPES.get(config.model_class_name or "")
    if recipe and not recipe.distilled:
        checkpoint = _with_full_transformer(checkpoint)
    checkpoint = replace(checkpoint, distilled=_is_distilled(checkpoint, config, recipe))
    for name in NAMES:
        is_needed = name in _needed_by(recipe)
        if config.component_paths.get(name, "").lower() == "none":
            if is_needed and name == UPSAMPLER:
                raise ConfigError(f"component_paths.{name} cannot be none, since {config.model_class_name} needs it")
            checkpoint = replace(checkpoint, left_out=checkpoint.left_out | {name})
        elif name in config.replaced_components:
            given = config.component_paths, config.weights_paths
            whole, weights = (locate(name, paths[name]) if name in paths else None for paths in given)
            checkpoint = _with_part(checkpoint, name, whole or _own_folder(checkpoint, name), weights)
        elif is_needed:
            checkpoint = _with_part(checkpoint, name, _own_folder(checkpoint, name) or _makers_file(checkpoint, name))
        elif _is_read_unasked(checkpoint, name) and (own := _own_folder(checkpoint, name)):
            checkpoint = _with_part(checkpoint, name, own)
    return checkpoint


def has_unshifted_scheduler(checkpoint: Checkpoint) -> bool:
    """Whether its scheduler leaves sigmas as they are, which is all that marks a distilled checkpoint."""
    config = checkpoint.config("scheduler")
    is_moved = config.get("use_dynamic_shifting") or config.get("shift_terminal") or config.get("shift", 1) != 1
    return config.get("_class_name") == "FlowMatchEulerDiscreteScheduler" and not is_moved


def _with_full_transformer(checkpoint: Checkpoint) -> Checkpoint:
    """LTX-2.5's index names the distilled transformer, and the other lies beside it."""
    if "transformer" in checkpoint.replaced or (full := _own_folder(checkpoint, "transformer_full")) is None:
        return checkpoint
    return replace(checkpoint, replaced={**checkpoint.replaced, "transformer": Replacement(full, full)})


def _is_distilled(checkpoint: Checkpoint, config: EngineConfig, recipe: Recipe | None) -> bool:
    """By the recipe, or else by the name of a replaced transformer, or else by the scheduler."""
    by_scheduler = has_unshifted_scheduler(checkpoint)
    own = checkpoint.replaced.get("transformer")
    if recipe:
        if own is None and config.model_card is None and recipe.distilled != by_scheduler:
            wanted = "a distilled" if recipe.distilled else "an undistilled"
            raise ConfigError(
                f"{config.model_class_name} needs {wanted} checkpoint, and by its scheduler this is not one;"
                " if that misleads, say which it is with --model-card"
            )
        return recipe.distilled
    if own is None or own.weights is None:
        return by_scheduler
    path = PurePosixPath(str(own.weights))
    name = path.parent.name if path.name == "transformer" else path.name
    return sounds_distilled(name) or (by_scheduler and {"dev", "full"}.isdisjoint(words_of(name)))


def _needed_by(recipe: Recipe | None) -> tuple[str, ...]:
    if recipe is None or not recipe.two_stage:
        return ()
    return (UPSAMPLER,) if recipe.distilled else (UPSAMPLER, DISTILLED_LORA)


def _is_named(checkpoint: Checkpoint, name: str) -> bool:
    """Whether the index gives this part a class. It lists one that is absent as `[null, null]`."""
    entry = checkpoint.read(INDEX).get(name)
    return all(entry) if entry else False


def _is_read_unasked(checkpoint: Checkpoint, name: str) -> bool:
    if name == UPSAMPLER:  # with which a distilled checkpoint has all that a second stage needs
        return checkpoint.is_distilled and any(
            file.endswith(".safetensors") for file in checkpoint.home(name).file_names()
        )
    if name == DIFFUSION_DECODER:  # as in diffusers, whose other pipelines decode with the VAE
        return checkpoint.pipeline == MODULAR_2_5
    return name == DURATION_HEAD and _is_named(checkpoint, name)


def _own_folder(checkpoint: Checkpoint, name: str) -> Source | None:
    """The checkpoint's folder of this name, if it has one."""
    home = checkpoint.home(name)
    if "config.json" not in home.file_names():
        return None
    home.fetch_small_files()
    return home


def _version_of(checkpoint: Checkpoint) -> str:
    """Which LTX it is, by its transformer's layers."""
    config = checkpoint.config("transformer")
    if not config.get("ff_bias", True):
        return "2.5"
    return "2.3" if config.get("cross_attn_mod") else "2"


def _makers_file(checkpoint: Checkpoint, name: str) -> Source:
    """The makers' file for this version: in the checkpoint's folder if it is there, and else on the hub."""
    repo, file = _MAKERS_FILES[_version_of(checkpoint)][name]
    if (own := Source(checkpoint.folder, file, checkpoint.repo, checkpoint.listing)).is_file:
        return own
    try:
        return find_source(f"{repo}/{file}")
    except CheckpointError as error:
        raise CheckpointError(
            f"two stages need a {name}, and {error}; give one with --component-paths.{name}"
        ) from None


def _with_part(checkpoint: Checkpoint, name: str, whole: Source | None, weights: Source | None = None) -> Checkpoint:
    """The checkpoint with a part that is a folder, a file, or a folder's config with other weights."""
    source = weights or whole
    assert source is not None
    if name == DISTILLED_LORA:
        if not source.is_file:
            raise CheckpointError(f"the {name} must be one .safetensors file, and {source} is a folder")
        return replace(checkpoint, adapters={name: source})
    checkpoint = replace(checkpoint, left_out=checkpoint.left_out - {name})
    if _is_named(checkpoint, name) and source == checkpoint.home(name):
        return checkpoint
    if name == UPSAMPLER and source.is_file:
        part = Replacement(weights=source, config=_upsampler_config(source))
    elif whole is None or "config.json" not in whole.file_names():
        raise CheckpointError(f"the {name} needs a folder with a config.json, and {source} is none")
    elif (found := checkpoint.read(str(whole.path / "config.json")).get("_class_name")) != _CLASSES[name]:
        raise CheckpointError(f"{whole} cannot be the {name}: it holds a {found!r:.80}, not a {_CLASSES[name]}")
    else:
        part = Replacement(whole, source)
    return replace(checkpoint, replaced={**checkpoint.replaced, name: part})


def _upsampler_config(file: Source) -> dict[str, Any]:
    """The config of an upsampler that is one file, from the shapes of its weights."""
    file.fetch([file])
    shapes = {key: entry.shape for key, entry in read_header(file.path).tensors.items()}
    first = shapes.get("initial_conv.weight", ())
    enlarging = shapes.get("upsampler.conv.weight") or shapes.get("upsampler.0.weight", ())
    if len(first) < 4 or len(enlarging) != 4 or enlarging[0] != 4 * first[0]:
        raise CheckpointError(f"{file} is not an LTX-2 latent upsampler that doubles the width and the height")
    return dict(
        _class_name=_CLASSES[UPSAMPLER],
        mid_channels=first[0],
        in_channels=first[1],
        dims=len(first) - 2,
        num_blocks_per_stage=sum(bool(re.fullmatch(r"res_blocks\.\d+\.conv1\.weight", key)) for key in shapes),
        use_rational_resampler="upsampler.conv.weight" in shapes,
    )
