"""The slow imports, for the server that ranks and workers fork from."""

# ruff: noqa: E402
import gc

gc.disable()

from pkgutil import resolve_name

import diffusers
import torch.distributed.fsdp  # noqa: F401
import transformers

import tests.support.rank  # noqa: F401
from impasto.catalog.families import FAMILIES

for name, family in FAMILIES.items():
    resolve_name(f"impasto.models.{family.implementation}")
    getattr(diffusers, name, None)
for name in ("Qwen2VLProcessor", "PixtralProcessor", "CLIPImageProcessor", "MistralModel", "Gemma3TextModel"):
    getattr(transformers, name)
gc.freeze()
gc.enable()
