"""Finds the base model of a transformer that is given alone, as one file or as a release's subfolder."""

import logging

from impasto.catalog.all_in_one import UNPREFIXED, keys_by_component
from impasto.catalog.architectures import Architecture
from impasto.catalog.cards import NO_CARD, find_card
from impasto.catalog.checkpoint import BY_NOISE, Facts
from impasto.catalog.clues import Clue, Shortlist, fact_clues, source_clues
from impasto.catalog.file_kinds import recognise
from impasto.catalog.other_models import unserved_model
from impasto.catalog.pipeline_files import UNET, shapes_in, stable_diffusion_base
from impasto.catalog.registry import installed
from impasto.catalog.releases import Releases
from impasto.catalog.replacements import describe, refusal_advice, transformer_named
from impasto.catalog.sources import PICKLE_SUFFIXES, Source, find_source
from impasto.config.engine import EngineConfig
from impasto.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_NAME_A_BASE = "name its base model, as in `impasto serve BASE --transformer-weights-path FILE`"


def with_base_model(config: EngineConfig) -> EngineConfig:
    """The same settings, with the base as the model and the file as its transformer's weights."""
    source = find_source(config.model, config.revision)
    if source.path.suffix in PICKLE_SUFFIXES:
        raise CheckpointError(f"{source} is a pickle, whose keys cannot be read this early; {_NAME_A_BASE}")
    if source.repo:
        logger.info("Fetching %r, to see which model it is", str(source))
        source.fetch([source])
    shapes = shapes_in(source)
    if base := stable_diffusion_base(shapes):
        return _on_base(config, source, base, UNET, "Stable Diffusion")
    own = {key: shapes[key] for key in keys_by_component(shapes).get(UNPREFIXED, shapes)}
    if (found := recognise(own) or recognise(shapes)) is None:
        raise CheckpointError(f"the keys of {source} are unknown here; if it is a transformer, {_NAME_A_BASE}")
    if not isinstance(found, Architecture):
        raise CheckpointError(
            f"{source} is {describe(found)}, not a transformer that can be served{refusal_advice(found, shapes)}"
        )

    releases = installed().releases_of(found, config.model_class_name)
    base = _base_of(source, found, found.facts_of_weights(own), releases, config)
    component = _which_transformer(source, base, config) if releases[base].facts.get("two_stages") else "transformer"
    if named := found.transformer_named(source.path.name):
        component = named
    elif found.named_transformers:
        logger.warning(
            "The name of %r does not say which transformer of %s it is, so it is taken for the %s. If it is another,"
            " serve the base model with --component-paths.NAME and this file, where NAME is %s",
            str(source),
            base,
            component,
            " or ".join(found.named_transformers),
        )
    config = _on_base(config, source, releases[base].base or base, component, found.name)
    unasked = found.named_transformers.keys() - set(config.replaced_components)  # the base's own stay out
    return config.model_copy(update=dict(component_paths=config.component_paths | dict.fromkeys(unasked, "none")))


def with_base_of_subfolder(config: EngineConfig) -> EngineConfig:
    """The same settings. A release that is a second transformer in its base's repository becomes that base's."""
    base = config.model.rpartition("/")[0]
    releases = (family.releases.get(config.model) for family in installed().families.values())
    if not any(release and release.base == base for release in releases):
        return config
    if "transformer" in config.replaced_components:
        raise ConfigError(f"the model {config.model!r} is a transformer, so the transformer is given twice")
    paths = config.component_paths | {"transformer": find_source(config.model, config.revision).pinned}
    return config.model_copy(update=dict(model=base, component_paths=paths))


def _on_base(config: EngineConfig, source: Source, base: str, component: str, kind: str) -> EngineConfig:
    if component in config.weights_paths:
        raise ConfigError(f"the model {config.model!r} is a file, so the weights of the {component} are given twice")
    logger.info("%r is a %s %s; the rest comes from %s", str(source), kind, component, base)
    weights = config.component_weights_paths | {component: source.pinned}
    revision = None if source.repo else config.revision
    return config.model_copy(update=dict(model=base, revision=revision, component_weights_paths=weights))


def _base_of(source: Source, architecture: Architecture, facts: Facts, releases: Releases, config: EngineConfig) -> str:
    """The hub id of the one release that the file can be of."""
    ids = list(releases)
    if not ids:
        raise CheckpointError(f"{source} is a {architecture.name} transformer; {_NAME_A_BASE}")
    if config.model_card is not None and config.model_card.lower() != NO_CARD:
        if card := find_card(config.model_card, ids):
            return card
        raise ConfigError(f"model_card {config.model_card!r:.80} does not fit {source}; give one of {', '.join(ids)}")
    if other := unserved_model(source, architecture):
        raise CheckpointError(
            f"by its name {source} is of {other}, which cannot be served from a single file; serve that model's"
            f" diffusers folder or hub id. If the name misleads, {_NAME_A_BASE}"
        )
    if "transformer_2" in config.replaced_components:
        facts = facts | {"two_stages": True}
    shortlist = Shortlist(ids)
    shortlist.narrow([*fact_clues(facts, releases), *source_clues(source, releases)])
    shortlist.narrow([Clue("default", frozenset(each for each in ids if not releases[each].needs_evidence))])
    bases = list(dict.fromkeys(releases[each].base or each for each in shortlist.ids))
    if len(bases) > 1:
        raise CheckpointError(
            f"{source} is a {architecture.name} transformer, and neither its keys nor its name say of which model;"
            f" {_NAME_A_BASE}, where BASE is {' or '.join(bases)}"
        )
    return shortlist.ids[0]


def _which_transformer(source: Source, base: str, config: EngineConfig) -> str:
    """Which of Wan 2.2's two transformers the file is. The other must be named too."""
    unnamed = [each for each in BY_NOISE if each not in config.replaced_components]
    own = transformer_named(source)
    if len(unnamed) < 2:
        return own or (unnamed or BY_NOISE)[0]
    other = "transformer" if own == "transformer_2" else "transformer_2"
    noise = "high" if other == "transformer" else "low"
    raise CheckpointError(
        f"{source} is one of the two transformers of {base}; add the {noise}-noise one with --component-paths.{other}"
        f" FILE. To keep the base model's, serve {base} with --component-paths.{own or 'transformer'} and this file"
    )
