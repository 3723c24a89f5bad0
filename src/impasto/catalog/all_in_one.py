"""Says which component each key of an all-in-one file belongs to, such as a ComfyUI checkpoint."""

import re
from collections.abc import Collection, Iterable

from impasto.catalog.architectures import BundledPart
from impasto.catalog.families import FamilySpec
from impasto.catalog.registry import installed

UNPREFIXED = "transformer"
_VAE = BundledPart("vae", r"(vae|first_stage_model)\.")


def keys_by_component(keys: Iterable[str], family: FamilySpec | None = None) -> dict[str, frozenset[str]]:
    """A file's keys, grouped. Those with no other component's prefix count as the transformer's."""
    parts = _known_parts()
    groups: dict[str, set[str]] = {}
    for key in keys:
        if encoder := re.match(r"text_encoders\.([^.]+)", key):
            component = _encoder_component(encoder[1], family)
        else:
            component = next((part.component for part in parts if re.match(part.prefix, key)), UNPREFIXED)
        groups.setdefault(component, set()).add(key)
    return {component: frozenset(group) for component, group in groups.items()}


def is_whole(component: str, keys: Collection[str]) -> bool:
    """Whether the keys are all of the component, and not a piece that a transformer's file carries along."""
    needed = (part.whole_if for part in _known_parts() if part.component == component)
    return all(any(key.startswith(beginning) for key in keys) for beginning in needed)


def _known_parts() -> list[BundledPart]:
    """The bundled parts of every family, since a file may be given to the wrong one, or to none."""
    return [_VAE, *(part for architecture in installed().architectures for part in architecture.bundled)]


def _encoder_component(comfy_name: str, family: FamilySpec | None) -> str:
    if family is None:
        return "text_encoder"
    if family.comfy_encoders:
        return family.comfy_encoders.get(comfy_name, f"text_encoders.{comfy_name}")
    return family.text[0]
