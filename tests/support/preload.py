"""The slow imports, for the server that ranks fork from."""

from pkgutil import resolve_name

import diffusers
import torch.distributed.fsdp  # noqa: F401
import transformers

import tests.support.rank  # noqa: F401
from impasto.catalog.families import FAMILIES

for name, family in FAMILIES.items():
    resolve_name(family.implementation)
    getattr(diffusers, name)
for name in ("Qwen2_5_VLTextModel", "Qwen3Model", "UMT5EncoderModel"):
    getattr(transformers, name)
