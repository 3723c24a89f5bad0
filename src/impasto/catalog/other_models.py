"""Tells from its name that a transformer is another model's, where its keys and shapes would pass."""

import logging
import re

from impasto.catalog.architectures import Architecture
from impasto.catalog.cards import facts_of_checkpoint
from impasto.catalog.checkpoint import BY_NOISE, DENOISERS, Checkpoint
from impasto.catalog.clues import Clue, Shortlist, fact_clues, weights_clues
from impasto.catalog.families import FamilySpec
from impasto.catalog.registry import installed
from impasto.catalog.releases import plain_name, words_of
from impasto.catalog.sources import Source

logger = logging.getLogger(__name__)


def unserved_model(source: Source, architecture: Architecture) -> str | None:
    """The model without a family here that the weights are named after, such as FLUX.1 Depth."""
    clues = weights_clues(source, installed().releases_of(architecture))
    words = {word for clue in clues for word in words_of(clue.name)}
    named = (model for model in architecture.unserved if model.lower() in words)
    return next((f"{architecture.name} {model}" for model in named), None)


def warn_of_other_models(checkpoint: Checkpoint, family: FamilySpec) -> None:
    """Warns of a transformer that is named after another model. It does not refuse, since a name may mislead."""
    if (architecture := family.architecture) is None:
        return
    sources = {name: own.weights for name, own in checkpoint.replaced.items() if name in DENOISERS and own.weights}
    for component, source in sources.items():
        if other := unserved_model(source, architecture) or _other_release(checkpoint, family, architecture, source):
            logger.warning(
                "By its name %r is of %s, and it is given as the %s of another model, so the result may be wrong;"
                " check the file and its base model",
                str(source),
                other,
                component,
            )
    if sources.keys() == set(BY_NOISE) and len({source.path.resolve() for source in sources.values()}) == 1:
        logger.warning(
            "%r is given as both transformers; the transformer is the high-noise one, and transformer_2 the low-noise",
            str(sources["transformer"]),
        )


def _other_release(
    checkpoint: Checkpoint, family: FamilySpec, architecture: Architecture, source: Source
) -> str | None:
    """The releases that the weights are named after, if the checkpoint can be none of them."""
    releases = installed().releases_of(architecture)
    possible = Shortlist(list(releases))
    possible.narrow(fact_clues(facts_of_checkpoint(checkpoint, family), releases))
    possible.narrow([Clue("its family", frozenset(family.cards))])
    for clue in weights_clues(source, releases):
        if named := sorted(each for each in clue.ids if re.search(releases[each].brand, plain_name(clue.name))):
            return " or ".join(named) if set(named).isdisjoint(possible.ids) else None
    return None
