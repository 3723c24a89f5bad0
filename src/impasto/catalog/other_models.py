"""Tells from its name that a transformer is another model's, where its keys and shapes would pass."""

import logging
import re

from impasto.catalog.architectures import Architecture, architecture_of
from impasto.catalog.cards import facts_of_checkpoint
from impasto.catalog.checkpoint import DENOISERS, Checkpoint
from impasto.catalog.clues import Clue, Shortlist, fact_clues, weights_clues
from impasto.catalog.families import FAMILIES, FamilySpec
from impasto.catalog.releases import RELEASES, plain_name, words_of
from impasto.catalog.sources import Source

logger = logging.getLogger(__name__)

# By architecture, its released models that need inputs which no family here gives them. Each is a word of a name.
_UNSERVED = {"FLUX.1": ("Kontext", "Fill", "Canny", "Depth", "Redux"), "Wan": ("VACE", "Animate")}


def unserved_model(source: Source, architecture: Architecture) -> str | None:
    """The model without a family here that the weights are named after, such as FLUX.1 Kontext."""
    words = {word for clue in weights_clues(source, _releases(architecture)) for word in words_of(clue.name)}
    named = (model for model in _UNSERVED.get(architecture.name, ()) if model.lower() in words)
    return next((f"{architecture.name} {model}" for model in named), None)


def warn_of_other_models(checkpoint: Checkpoint, family: FamilySpec) -> None:
    """Only warns, since a name may mislead."""
    if (architecture := architecture_of(checkpoint.pipeline)) is None:
        return
    sources = {name: own.weights for name, own in checkpoint.replaced.items() if name in DENOISERS and own.weights}
    for component, source in sources.items():
        if other := unserved_model(source, architecture) or _other_release(checkpoint, family, architecture, source):
            logger.warning(
                "By its name %r is of %s, and it is given as the %s of another model, so the result may be wrong;"
                " check the file and its base model",
                *(str(source), other, component),
            )
    if len(sources) == 2 and len({source.path.resolve() for source in sources.values()}) == 1:
        logger.warning(
            "%r is given as both transformers; the transformer is the high-noise one, and transformer_2 the low-noise",
            str(sources["transformer"]),
        )


def _other_release(
    checkpoint: Checkpoint, family: FamilySpec, architecture: Architecture, source: Source
) -> str | None:
    """The releases that the weights are named after, if the checkpoint can be none of them."""
    ids = _releases(architecture)
    possible = Shortlist(ids)
    possible.narrow([*fact_clues(facts_of_checkpoint(checkpoint), ids), Clue("its family", frozenset(family.cards))])
    for clue in weights_clues(source, ids):
        if named := sorted(each for each in clue.ids if re.search(RELEASES[each].brand, plain_name(clue.name))):
            return " or ".join(named) if set(named).isdisjoint(possible.ids) else None
    return None


def _releases(architecture: Architecture) -> list[str]:
    return [each for pipeline in architecture.pipelines for each in FAMILIES[pipeline].cards if each in RELEASES]
