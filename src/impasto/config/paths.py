"""Paths in the settings."""

import os
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> str:
    """The path as a worker needs it, which may have another working directory."""
    return os.path.normpath(Path(path).expanduser().absolute())
