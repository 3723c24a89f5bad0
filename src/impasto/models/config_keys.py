"""The keys of a checkpoint's configs. Each is used, is known to be unneeded, is warned of, or stops the start.

Most keys only shape the library's layers, which the families reuse. A family calls `require` for each key that its own
code takes for granted.
"""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
from diffusers.pipelines import ltx2
from packaging.version import InvalidVersion, Version

from impasto.catalog.checkpoint import INDEX, Checkpoint, config_name
from impasto.catalog.modular_index import BLOCKS
from impasto.errors import CheckpointError, one_line

# Released configs have these, and their classes never read them.
_UNNEEDED = {
    "QwenImageTransformer2DModel": {"pooled_projection_dim"},
    "AutoencoderKLFlux2": {"force_upcast"},
    "AutoencoderKLWan": {"clip_output"},
}
# The same network under two names.
_SAME_LAYERS = {"AutoencoderKLQwenImage": "AutoencoderKLWan"}
# OmniGen2 brings its own code, which is never run. These are the keys that it reads.
_OMNIGEN2_KEYS = {
    "transformer": {
        *("patch_size", "in_channels", "out_channels", "hidden_size", "num_layers", "num_refiner_layers"),
        *("num_attention_heads", "num_kv_heads", "multiple_of", "ffn_dim_multiplier", "norm_eps"),
        *("axes_dim_rope", "axes_lens", "text_feat_dim", "timestep_scale"),
    },
    "scheduler": {"num_train_timesteps", "dynamic_time_shift"},
}


class OneOf:
    """Several values that a key may have, for `require`."""

    def __init__(self, *values: Any) -> None:
        self.values = values


def config_path(checkpoint: Checkpoint, component: str) -> Path:
    """The file that the component's config comes from, which for a lone ControlNet is that of its weights."""
    if (own := checkpoint.replaced.get(component)) and own.config and own.weights:
        return own.weights.path
    return checkpoint.path(component) / config_name(component)


def with_defaults(config: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """The config as the class `kind` reads it."""
    return {name: argument.default for name, argument in inspect.signature(kind).parameters.items()} | dict(config)


def require(file: Path, config: Mapping[str, Any], **supported: Any) -> None:
    """Stops the start unless each key that `config` has is at its supported value, or at `OneOf` them."""
    for key, expected in supported.items():
        values = [_as_json(value) for value in (expected.values if isinstance(expected, OneOf) else [expected])]
        if key in config and (found := _as_json(config[key])) not in values:
            raise CheckpointError(
                f"{file} has {key}={found!r:.80}, which is not supported; use a checkpoint with"
                f" {key}={' or '.join(map(repr, values))}, or run this one with its own library"
            )


def build_model(checkpoint: Checkpoint, component: str, kind: Any) -> Any:
    """The component as a model of class `kind`, if that is what the checkpoint calls it."""
    file = config_path(checkpoint, component)
    config = checkpoint.config(component)
    named = checkpoint.class_name(component) if checkpoint.has_index else None
    # Training with FSDP puts its name before the class's.
    if named and named.removeprefix("FSDP") not in (kind.__name__, _SAME_LAYERS.get(kind.__name__)):
        raise CheckpointError(
            f"the {component} in {file.parent} is of class {named!r:.80}, which is not supported for"
            f" {checkpoint.pipeline}; use one of class {kind.__name__}"
        )
    return _from_config(kind, config, file)


def build_scheduler(checkpoint: Checkpoint) -> Any:
    file = config_path(checkpoint, "scheduler")
    config = checkpoint.config("scheduler")
    if not hasattr(diffusers.schedulers, name := _scheduler_name(checkpoint)):
        raise CheckpointError(f"{checkpoint.folder} names an unknown scheduler, {name!r}")
    known = _known_keys(checkpoint, "scheduler") or set()
    used = {key: value for key, value in config.items() if key in known}
    kind = getattr(diffusers.schedulers, name)
    return _from_config(kind, {key: used[key] for key in used.keys() & _arguments(kind)}, file)


def ignored_keys(checkpoint: Checkpoint) -> list[str]:
    """A warning for each config with keys that diffusers does not know, and so would ignore too.

    Where a newer diffusers wrote the config, such a key may well change the result, and it stops the start.
    """
    if not checkpoint.has_index:
        return []
    warnings = []
    for file, config, known in _diffusers_configs(checkpoint):
        unknown = [key for key, value in config.items() if key not in known and _may_matter(key, value)]
        if not unknown:
            continue
        listed = ", ".join(f"{key!r:.60}: {config[key]!r:.60}" for key in unknown)
        if _is_newer(version := config.get("_diffusers_version")):
            raise CheckpointError(
                f"{file} was written by diffusers {version!r:.40} and has {listed}, which the installed"
                f" {diffusers.__version__} does not know; upgrade Impasto, or remove what changes nothing from the file"
            )
        warnings.append(f"Ignoring {listed} in {file}: not known to diffusers {diffusers.__version__}")
    if "scheduler" in checkpoint.components():
        used = _scheduler_name(checkpoint)
        own = checkpoint.config("scheduler").get("_class_name")
        if own not in (None, used):
            file = config_path(checkpoint, "scheduler")
            warnings.append(f"Ignoring '_class_name': {own!r:.60} in {file}: {INDEX} names {used!r:.60}")
    return warnings


def _diffusers_configs(checkpoint: Checkpoint) -> Iterator[tuple[Path, dict[str, Any], set[str]]]:
    """Each file, its content and the keys that are known. transformers' configs take any key, so they are left out."""
    if pipeline := getattr(diffusers, checkpoint.pipeline, None):
        yield checkpoint.index_file, checkpoint.read(INDEX), _index_keys(checkpoint, pipeline)
    for component in checkpoint.components():
        file = config_path(checkpoint, component)
        known = _known_keys(checkpoint, component)
        if known is not None and file.is_file():
            yield file, checkpoint.config(component), known


def _index_keys(checkpoint: Checkpoint, pipeline: Any) -> set[str]:
    """The components and the options that the pipeline reads from its index."""
    if not checkpoint.is_modular:
        return _arguments(pipeline)
    named = getattr(diffusers, str(checkpoint.read(INDEX).get(BLOCKS)), None)
    blocks = (named or getattr(diffusers, pipeline.default_blocks_name))()
    return {spec.name for spec in (*blocks.expected_components, *blocks.expected_configs)}


def _known_keys(checkpoint: Checkpoint, component: str) -> set[str] | None:
    """The keys that the component's class reads; None if it is no model or scheduler of diffusers'."""
    if checkpoint.pipeline == "OmniGen2Pipeline" and component in _OMNIGEN2_KEYS:
        return _OMNIGEN2_KEYS[component]
    name = _scheduler_name(checkpoint) if component == "scheduler" else checkpoint.class_name(component)
    kind: Any = getattr(diffusers, name, None) or getattr(ltx2, name, None)
    if diffusers.ConfigMixin not in getattr(kind, "__mro__", ()):
        return None
    # A scheduler's config keeps the keys of those that it has been swapped for.
    relatives = kind._get_compatibles() if issubclass(kind, diffusers.SchedulerMixin) else []
    return _arguments(kind).union(_UNNEEDED.get(name, ()), *map(_arguments, relatives))


def _scheduler_name(checkpoint: Checkpoint) -> str:
    """The scheduler's class. As in stock, the index chooses it for the scheduler that lies beside it."""
    if checkpoint.has_index and checkpoint.path("scheduler") == checkpoint.home("scheduler").path:
        return checkpoint.class_name("scheduler")
    return str(checkpoint.config("scheduler").get("_class_name"))


def _from_config(kind: Any, config: dict[str, Any], file: Path) -> Any:
    try:
        return kind.from_config(config)
    except Exception as error:  # a constructor may raise anything at a value that it does not expect
        raise CheckpointError(f"{kind.__name__} cannot be built from {file}: {one_line(error)}") from None


def _arguments(kind: Any) -> set[str]:
    return set(inspect.signature(kind).parameters)


def _may_matter(key: str, value: Any) -> bool:
    """Whether an unknown key could change the result. The weights' reader answers for `quantization_config`."""
    return not key.startswith("_") and key != "quantization_config" and value not in (None, [None, None])


def _is_newer(version: Any) -> bool:
    try:
        return Version(str(version)) > Version(diffusers.__version__)
    except InvalidVersion:  # missing, or no version
        return False


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
