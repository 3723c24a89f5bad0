"""A module for each family's tiny checkpoints. The shared tests find every module here.

One may export `MATRIX` and `VARIANTS`, as in `checkpoints`; `RELEASED`, as in `released`; and `STOCK_CALLS`, as in
`stock`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.text_encoders import Parts


@dataclass(frozen=True)
class Family:
    pipeline: str  # diffusers class name
    parts: Callable[[], Parts]  # its constructor arguments
    request: Parts  # settings of a small valid request, less prompt, seed and pictures
    pictures: int = 0  # the most that the tests give it
    token_side: int = 16
    voices: int = 0  # the most that the tests give it
    write: Callable[[Parts, Path], None] | None = None  # where diffusers has no pipeline to save it


def collected(name: str) -> dict[str, Any]:
    """The dictionaries of that name in all the modules, as one."""
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {key: value for module in modules for key, value in getattr(module, name, {}).items()}
