"""Puts the files and folders that the settings name in the place of a checkpoint's own components."""

import logging
from collections.abc import Collection
from dataclasses import replace

from impasto.catalog import all_in_one
from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import DENOISERS, INDEX, Checkpoint, Replacement, config_name, has_weights
from impasto.catalog.families import FamilySpec
from impasto.catalog.file_kinds import CONTROLNET, LORA, TEXT_ENCODER, UNET, VAE, encoder_places, recognise
from impasto.catalog.headers import read_header, refuse_unreadable_format
from impasto.catalog.noise_levels import TRANSFORMERS, noise_level
from impasto.catalog.original_names import Shapes
from impasto.catalog.sources import Source, find_source
from impasto.config.engine import EngineConfig
from impasto.errors import CheckpointError, ConfigError, nearest

logger = logging.getLogger(__name__)

Groups = dict[str, frozenset[str]]  # a file's keys, by component
_VISION = "visual."  # in the keys of Qwen2.5-VL's vision tower
_ADVICE = {
    LORA: "give it with --lora-path",
    CONTROLNET: "give it with --controlnet",
    VAE: "give it with --component-paths.vae",
    UNET: "give it with --transformer-weights-path to the Stable Diffusion model that it was made from",
}


def with_replacements(checkpoint: Checkpoint, family: FamilySpec, config: EngineConfig) -> Checkpoint:
    """The checkpoint with the components that the settings name. Of those on the hub, it fetches the configs."""
    replaced = {}
    left_out = set()
    for component in config.replaced_components:
        if component in family.extras:
            continue
        known = [part for part in family.components if part in checkpoint.read(INDEX) or part in checkpoint.implied]
        if component not in known:
            known += family.extras
            raise ConfigError(
                f"this {family.name} model reads no component {component!r:.80}{nearest(component, known)};"
                f" it has {', '.join(known)}"
            )
        whole = config.component_paths.get(component)
        weights = config.weights_paths.get(component)
        if whole is not None and whole.lower() == "none":
            if component not in family.optional or weights:
                raise ConfigError(f"component_paths.{component} cannot be none, since the {component} is needed")
            left_out.add(component)
        else:
            replaced[component] = _replacement(component, whole, weights)
    return replace(checkpoint, replaced=replaced, left_out=frozenset(left_out))


def _replacement(component: str, whole: str | None, weights: str | None) -> Replacement:
    source = locate(component, whole) if whole else None
    if not has_weights(component):
        if source is None or source.is_file or weights:
            raise ConfigError(f"the {component} has no weights, so give its folder with component_paths.{component}")
        return Replacement(folder=source)
    folder = source if source and config_name(component) in source.file_names() else None
    if source and weights and folder is None:
        raise ConfigError(f"the weights of the {component} are given twice, as {whole!r} and as {weights!r}")
    return Replacement(folder, locate(component, weights) if weights else source)


def locate(component: str, given: str, called: str | None = None) -> Source:
    """Where a component is. A folder with a subfolder of the component's name stands for that subfolder.

    `called` is the word for it in a refusal, where that is not its name.
    """
    try:
        source = find_source(given)
        if not source.is_file:
            subfolder = source.child(component)
            if subfolder.file_names():
                source = subfolder
            source.fetch_small_files()
    except CheckpointError as error:
        raise CheckpointError(f"for the {called or component}, {error}") from None
    return source


def with_files_examined(checkpoint: Checkpoint, family: FamilySpec, download: bool) -> Checkpoint:
    """Refuses a file that is not what it is given as, and lets an all-in-one file supply the other components."""
    replaced = dict(checkpoint.replaced)
    for component in sorted(checkpoint.replaced):
        if (source := replaced[component].weights) is None or component in family.extras:
            continue
        if download:
            checkpoint.fetch_weights([component])
        elif source.repo is not None and not source.path.is_file():
            continue
        shapes = checkpoint.shapes(component)
        refuse_unreadable_format(str(source), checkpoint.config(component).get("quantization_config"), shapes)
        groups = all_in_one.keys_by_component(shapes, family)
        own = _own_keys(family, component, source, shapes, groups)
        if component in DENOISERS:
            _check_transformer(checkpoint, family, component, source, {key: shapes[key] for key in own or shapes})
            replaced |= _supplied(replace(checkpoint, replaced=replaced), source, groups)
        replaced[component] = replace(replaced[component], keys=own)
        sees = family.needs_pictures or (family.text_encoder_sees and component == family.text[0])
        if download and sees and "vision_config" in checkpoint.config(component):
            replaced[component] = _with_vision_tower(checkpoint, component, replaced[component], own or shapes)
    return replace(checkpoint, replaced=replaced)


def _with_vision_tower(
    checkpoint: Checkpoint, component: str, replacement: Replacement, keys: Collection[str]
) -> Replacement:
    """An editor's text encoder, with the base model's vision tower if it lacks one, as GGUF files do."""
    if not keys or any(_VISION in key for key in keys):
        return replacement
    names = checkpoint.weight_names(component)
    home = checkpoint.home(component)
    if (index := home.path / "model.safetensors.index.json").is_file():
        shards = {shard for key, shard in checkpoint.read(str(index)).get("weight_map", {}).items() if _VISION in key}
        names = [home.child(shard).name for shard in sorted(shards)]
    home.fetch(replace(home, name=name) for name in names)
    files = [path for name in names if (path := home.root / name).is_file() and path.suffix == ".safetensors"]
    tower = {key for path in files for key in read_header(path).tensors if _VISION in key}
    if not tower:
        raise CheckpointError(
            f"{replacement} has no vision tower, which this model needs, and the base model has no weights to take it"
            f" from; keep the base model's {component}, or give a file that has the tower"
        )
    logger.info("%r has no vision tower, so the base model's is read", str(replacement))
    return replace(replacement, keys=frozenset({*keys, *tower}), borrowed=tuple(files))


def _own_keys(
    family: FamilySpec, component: str, source: Source, shapes: Shapes, groups: Groups
) -> frozenset[str] | None:
    """The keys of a file that are this component's; None if all are. It refuses a file of another kind."""
    rest = groups.get(all_in_one.UNPREFIXED, frozenset())
    if component in DENOISERS:
        return rest if rest and len(groups) > 1 else None
    found = recognise({key: shapes[key] for key in rest})
    holds_several = isinstance(found, Architecture) or len(groups.keys() - {all_in_one.UNPREFIXED}) > 1
    if holds_several and component in groups:
        return groups[component]
    expected = VAE if component.endswith("vae") else TEXT_ENCODER
    if found not in (None, expected):
        raise CheckpointError(
            f"{source} is {describe(found)}, not the {component}{refusal_advice(found, shapes, family)}"
        )
    places = encoder_places(shapes, family)
    is_misplaced = component.startswith("text_encoder") and places and component not in places
    if found == TEXT_ENCODER and is_misplaced:
        raise CheckpointError(
            f"{source} is another text encoder than the {component}{refusal_advice(found, shapes, family)}"
        )
    return None


def _supplied(checkpoint: Checkpoint, source: Source, groups: Groups) -> dict[str, Replacement]:
    """The other components that a transformer's file holds, less those that something else names."""
    supplied = {}
    for component in sorted(groups.keys() - {all_in_one.UNPREFIXED}):
        if component in checkpoint.replaced:
            logger.info("The %s in %r is not read, since another is named", component, str(source))
        elif component not in checkpoint.components():
            logger.warning("The %r in %r is not read, since this model runs without one", component, str(source))
        elif not all_in_one.is_whole(component, groups[component]):
            logger.warning("%r holds only a part of the %s, so the base model's are read", str(source), component)
        else:
            supplied[component] = Replacement(weights=source, keys=groups[component])
    return supplied


def _check_transformer(
    checkpoint: Checkpoint, family: FamilySpec, component: str, source: Source, shapes: Shapes
) -> None:
    """Refuses another model's weights. Keys that are unknown here are left for the worker to judge."""
    found = recognise(shapes, family.architecture)
    if found is None:
        return
    if not isinstance(found, Architecture) or found != family.architecture:
        advice = refusal_advice(found, shapes, family)
        raise CheckpointError(f"{source} is {describe(found)}, not a transformer of {family.name}{advice}")
    facts = found.facts_of_weights(shapes)
    expected = found.facts_of_config(checkpoint.config(component))
    for name in sorted(facts.keys() & expected.keys()):
        if facts[name] != expected[name]:
            raise CheckpointError(f"{source} {found.describe_mismatch(name, facts[name], expected[name])}")
    named = transformer_named(source) if checkpoint.has_two_stages else found.transformer_named(source.path.name)
    if named not in (None, component):
        logger.warning("%r is given as the %s, but by its name it is the %s", str(source), component, named)


def transformer_named(source: Source) -> str | None:
    """Which of Wan 2.2's transformers a name speaks of: the first is for high noise, and the second for low."""
    return TRANSFORMERS.get(noise_level(source.path))


def describe(found: Architecture | str | None) -> str:
    """What `recognise` found, in words."""
    if isinstance(found, Architecture):
        return f"a {found.name} transformer"
    return found or "of no known model"


def refusal_advice(found: Architecture | str | None, shapes: Shapes, family: FamilySpec | None = None) -> str:
    """A clause to append to the refusal of a file. `family` is the base model's, if one is named."""
    if found == TEXT_ENCODER:
        if family is None:
            return "; name a base model, and give it with --component-paths.NAME, such as text_encoder"
        flags = [f"--component-paths.{place}" for place in encoder_places(shapes, family)]
        return f"; give it with {' or '.join(flags)}" if flags else "; this model reads only CLIP and T5 encoders"
    if isinstance(found, Architecture):
        return f"; give it with --transformer-weights-path to a {found.name} base model, or serve it alone"
    return f"; {_ADVICE[found]}" if found in _ADVICE else ""
