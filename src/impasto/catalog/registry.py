"""Finds the installed families. Built-in ones and those of other packages register through one entry-point group."""

import logging
import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.original_names import OriginalLayout, Renaming
from impasto.catalog.releases import Releases
from impasto.catalog.settings import Settings

logger = logging.getLogger(__name__)

GROUP = "impasto.families"
_BUILT_IN = EntryPoint("impasto", "impasto.families:FAMILIES", GROUP)  # as in pyproject.toml


@dataclass(frozen=True)
class Registry:
    """The families that can be served, and why any others that are installed cannot."""

    families: dict[str, FamilySpec]  # by pipeline
    faults: tuple[str, ...] = ()

    def warn_of_faults(self) -> None:
        for fault in self.faults:
            logger.warning("%s", fault)

    def family_of(self, pipeline: str) -> FamilySpec | None:
        """The family that runs the checkpoints of a pipeline's class."""
        others = (family for family in self.families.values() if pipeline in family.other_pipelines)
        return self.families.get(pipeline) or next(others, None)

    @property
    def architectures(self) -> list[Architecture]:
        by_name = {each.architecture.name: each.architecture for each in self.families.values() if each.architecture}
        return list(by_name.values())

    def releases_of(self, architecture: Architecture, pipeline: str | None = None) -> Releases:
        """The released models of an architecture: those of the pipeline if it is one of them, or else all."""
        relatives = [family for family in self.families.values() if family.architecture == architecture]
        chosen = [family for family in relatives if pipeline in (family.pipeline, *family.other_pipelines)] or relatives
        return {hub_id: release for family in chosen for hub_id, release in family.releases.items()}

    def original_layout(self, class_name: str) -> OriginalLayout | None:
        return next(filter(None, (each.original_layouts.get(class_name) for each in self.architectures)), None)

    def renaming(self, class_name: str) -> Renaming | None:
        return next(filter(None, (each.renamings.get(class_name) for each in self.architectures)), None)


@cache
def installed() -> Registry:
    """The registry of this environment. A faulty package is left out, so that it stops no other model."""
    # The built-in families come first, so that none is displaced. They are there in an uninstalled source tree too.
    families: dict[str, FamilySpec] = {family.pipeline: family for family in _BUILT_IN.load()}
    owners = dict.fromkeys(families, "Impasto")
    faults = []
    for entry in sorted(entry_points(group=GROUP), key=_describe):
        if entry.value == _BUILT_IN.value:
            continue
        package = _describe(entry)
        try:
            value = entry.load()
        except (Exception, SystemExit) as error:
            faults.append(f"The families of {package} are left out: it cannot be imported ({error!r:.300})")
            continue
        if fault := _fault_in(value):
            faults.append(f"The families of {package} are left out: {fault}")
            continue
        for family in value:
            if owner := owners.get(family.pipeline):
                faults.append(f"The family {family.name} of {package} is left out: {owner} has {family.pipeline}")
            else:
                families[family.pipeline] = family
                owners[family.pipeline] = package
    return Registry(families, tuple(faults))


def _describe(entry: EntryPoint) -> str:
    return f"the package {entry.dist.name if entry.dist else entry.name} ({entry.value})"


def _fault_in(value: object) -> str | None:
    """Why an entry point's value is not a list of families that can be used."""
    if not isinstance(value, list | tuple):
        return f"its entry point must be a list of FamilySpec, and is a {type(value).__name__}"
    for family in value:
        if not isinstance(family, FamilySpec):
            return f"its entry point must be a list of FamilySpec, and holds a {type(family).__name__}"
        if not isinstance(family.pipeline, str):
            return f"the pipeline of {family.name} must be the name of a class"
        if not re.fullmatch(r"[\w.]+:[\w.]+", str(family.implementation)):
            return f"the implementation of {family.name} must be a string, as in 'package.module:Name'"
        if not (isinstance(family.settings, type) and issubclass(family.settings, Settings)):
            return f"the settings of {family.name} must be a subclass of Settings"
        for name, field in family.settings.model_fields.items():
            if field.is_required() and name != "prompt":
                return f"the setting {name} of {family.name} needs a default"
        if not isinstance(family.architecture, Architecture | None):
            return f"the architecture of {family.name} must be an Architecture"
    return None
