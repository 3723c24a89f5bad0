"""Chooses the model card whose defaults a checkpoint gets, and says why."""

import logging
from collections.abc import Iterable, Iterator

from impasto.catalog.checkpoint import INDEX, Checkpoint, Facts
from impasto.catalog.clues import Clue, Shortlist, fact_clues, name_clues, source_clues, weights_clues
from impasto.catalog.families import DEMO, FamilySpec
from impasto.catalog.releases import Releases, plain_name, sounds_distilled
from impasto.catalog.sources import Source
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError

logger = logging.getLogger(__name__)

NO_CARD = "none"
_UNSURE = "Nothing in this checkpoint or its name says for sure whether it is a distilled or a base model"


def find_card(given: str, ids: Iterable[str]) -> str | None:
    """The id that a user means: in any case and with any separators, with or without its owner."""
    for hub_id in ids:
        without_owner = hub_id.rpartition("/")[2]
        if plain_name(given) in (plain_name(hub_id), plain_name(without_owner)):
            return hub_id
    return None


def choose_card(checkpoint: Checkpoint, family: FamilySpec, config: EngineConfig) -> str | None:
    """The id of one of the family's cards. None leaves the pipeline's own defaults."""
    if config.model_card is not None:
        card = _given_card(config.model_card, family)
        reason = "model_card"
    elif config.model == DEMO:
        return DEMO  # which is no choice to explain
    else:
        card, reason = _inferred_card(checkpoint, family)
    if card is None:
        logger.info("The defaults are the %s pipeline's, with no model card (%s)", family.name, reason)
    else:
        logger.info("The defaults are those of the card of %s, chosen by %s", card, reason)
    return card


def _given_card(given: str, family: FamilySpec) -> str | None:
    if given.lower() == NO_CARD:
        return None
    if card := find_card(given, family.cards):
        return card
    raise ConfigError(f"model_card {given!r:.80} is not of {family.name}; give {', '.join(family.cards)} or {NO_CARD}")


def _inferred_card(checkpoint: Checkpoint, family: FamilySpec) -> tuple[str | None, str]:
    """The card that the checkpoint's configs and names point to, and the reason, for the log."""
    releases = family.releases
    facts = facts_of_checkpoint(checkpoint, family)
    if not releases:
        return None, "the family has none"
    clues = list(_clues(checkpoint, releases))
    shortlist = Shortlist(list(releases))
    shortlist.narrow([*fact_clues(facts, releases), *clues])
    is_doubtful = len({releases[each].distilled for each in shortlist.ids}) > 1
    is_full_size = any(releases[each].facts.get("blocks", -1) == facts.get("blocks") for each in shortlist.ids)
    if is_full_size:
        by_shift = _shift_clues(checkpoint, releases)
        shortlist.narrow(by_shift)
        clues += by_shift

    cards = [family.cards[each] for each in shortlist.ids]
    cards_agree = all(card == cards[0] for card in cards)
    if is_full_size or (shortlist.reasons and cards_agree):
        card = min(shortlist.ids, key=lambda each: releases[each].distilled)  # too many steps still give a picture
        reason = " and ".join(shortlist.reasons) or "its size"
    else:
        card = None
        reason = "neither its configs nor its name point to one"
    doubt = _UNSURE if is_doubtful else _doubt(card, releases, shortlist, clues)
    if doubt:
        logger.warning(
            "%s. It gets the defaults of %s; to choose, give --model-card %s, or --default-sampling-params",
            doubt,
            card or "its pipeline",
            " or ".join(releases),
        )
    return card, reason


def _doubt(card: str | None, releases: Releases, shortlist: Shortlist, clues: list[Clue]) -> str | None:
    """Why the checkpoint may want few steps where it gets many, or the other way round."""
    is_distilled = card is not None and releases[card].distilled
    for clue in shortlist.overruled:
        if clue in clues and {releases[each].distilled for each in clue.ids} == {not is_distilled}:
            return f"By {clue.reason} this is a {'base' if is_distilled else 'distilled'} model, against other signs"
    if not is_distilled and (named := [clue for clue in clues if sounds_distilled(clue.name)]):
        return f"By {named[0].reason} this is a distilled model, and no card here is known to fit it"
    return None


def facts_of_checkpoint(checkpoint: Checkpoint, family: FamilySpec) -> Facts:
    return family.architecture.facts_of_checkpoint(checkpoint) if family.architecture else checkpoint.facts()


def _clues(checkpoint: Checkpoint, releases: Releases) -> Iterator[Clue]:
    """The clues, strongest first: a replaced transformer's, then the base's own files, then where the base lies."""
    index = checkpoint.read(INDEX) if checkpoint.has_index else {}
    saved_from = list(name_clues("its _name_or_path", checkpoint.config("transformer").get("_name_or_path"), releases))
    of_weights: list[Clue] = []
    if (own := checkpoint.replaced.get(checkpoint.denoiser)) and own.weights:
        if own.folder == own.weights:
            yield from saved_from
        of_weights = list(weights_clues(own.weights, releases))
    # A name that gives only the family says less than the base that the user chose.
    vague = [clue for clue in of_weights if any(releases[each].is_vague(clue.name) for each in releases)]
    yield from (clue for clue in of_weights if clue not in vague)
    if isinstance(distilled := index.get("is_distilled"), bool):
        alike = frozenset(each for each in releases if releases[each].distilled == distilled)
        yield Clue(f"is_distilled={distilled}", alike)
    if index.get("sample_sigmas"):
        yield Clue("its sample_sigmas", frozenset(each for each in releases if releases[each].distilled))
    if checkpoint.repo and (card := find_card(checkpoint.repo, releases)):
        yield Clue("its id", frozenset([card]), checkpoint.repo)
    yield from saved_from
    yield from name_clues("its _name_or_path", index.get("_name_or_path"), releases)
    yield from source_clues(Source(checkpoint.folder, repo=checkpoint.repo), releases)
    yield from vague


def _shift_clues(checkpoint: Checkpoint, releases: Releases) -> list[Clue]:
    if not any(releases[each].shift for each in releases):
        return []
    scheduler = checkpoint.config("scheduler")
    shift = scheduler.get("flow_shift", scheduler.get("shift"))
    alike = frozenset(each for each in releases if releases[each].shift == shift)
    return [Clue(f"its scheduler's shift of {shift!r:.20}", alike)]
