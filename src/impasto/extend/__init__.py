"""The public names with which another package declares a family. None imports torch, so the front process can use them.

The names for the family's stages are in `impasto.extend.stages`.
"""

from impasto.catalog.families import FamilySpec
from impasto.catalog.settings import Scale, Steps
from impasto.catalog.settings_kinds import CfgSettings
from impasto.errors import CheckpointError

__all__ = ["CfgSettings", "CheckpointError", "FamilySpec", "Scale", "Steps"]
