"""The slow imports, for the server that ranks and workers fork from."""

# ruff: noqa: E402
import gc

gc.disable()

from pkgutil import resolve_name

import diffusers
import torch.distributed.fsdp  # noqa: F401
import transformers

import tests.support.rank  # noqa: F401
from impasto.families import FAMILIES

for family in FAMILIES:
    resolve_name(family.implementation)
    getattr(diffusers, family.pipeline, None)
for name in ("Qwen2VLProcessor", "PixtralProcessor", "CLIPImageProcessor", "MistralModel", "Gemma3TextModel"):
    getattr(transformers, name)
gc.freeze()
gc.enable()
