"""The built-in model families. Each folder here declares its `FAMILIES`, and is found without being named."""

from importlib import import_module
from pkgutil import iter_modules

from impasto.catalog.families import FamilySpec

FAMILIES: list[FamilySpec] = [
    family for folder in iter_modules(__path__) for family in import_module(f"{__name__}.{folder.name}").FAMILIES
]
