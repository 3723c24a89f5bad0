"""FLUX.2-dev and FLUX.2-klein."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import UNDISTILLED, Release
from impasto.families.flux2 import original_names
from impasto.families.flux2.settings import Flux2KleinSettings, Flux2Settings


class _Flux2Architecture(Architecture):
    """Its config embeds guidance unless it says otherwise."""

    def facts_of_config(self, config: Mapping[str, Any]) -> Facts:
        return super().facts_of_config({"guidance_embeds": True, **config})


def _klein(blocks: int, other_size: str) -> Release:
    return Release(
        brand="klein",
        named=r"klein\db|distill",
        unless=f"{other_size}|{UNDISTILLED}",
        facts=dict(blocks=blocks, guidance_embeds=False),
        distilled=True,
        card=dict(num_inference_steps=4, guidance_scale=1.0),
    )


def _klein_base(blocks: int, other_size: str) -> Release:
    return Release(
        brand="klein", named=UNDISTILLED, unless=other_size, facts=dict(blocks=blocks, guidance_embeds=False)
    )


_DEV = FamilySpec(
    name="FLUX.2-dev",
    pipeline="Flux2Pipeline",
    implementation="impasto.families.flux2.stages:Flux2",
    settings=Flux2Settings,
    inputs="0 to 10",
    chat_tokenizer="tokenizer",
    architecture=_Flux2Architecture(
        name="FLUX.2",
        signs=("single_stream_modulation",),
        blocks="single_blocks|single_transformer_blocks",
        blocks_key="num_single_layers",
        switches={"guidance_embeds": "guidance_in|guidance_embedder"},
        original_layouts={"Flux2Transformer2DModel": original_names.TRANSFORMER},
    ),
    releases={
        "black-forest-labs/FLUX.2-dev": Release(
            brand="flux", named="flux2dev", facts=dict(blocks=48, guidance_embeds=True)
        ),
    },
)
_KLEIN = replace(
    _DEV,
    name="FLUX.2-klein",
    pipeline="Flux2KleinPipeline",
    implementation="impasto.families.flux2.stages:Flux2Klein",
    settings=Flux2KleinSettings,
    releases={
        "black-forest-labs/FLUX.2-klein-4B": _klein(blocks=20, other_size="9b"),
        "black-forest-labs/FLUX.2-klein-9B": _klein(blocks=24, other_size="4b"),
        "black-forest-labs/FLUX.2-klein-base-4B": _klein_base(blocks=20, other_size="9b"),
        "black-forest-labs/FLUX.2-klein-base-9B": _klein_base(blocks=24, other_size="4b"),
    },
)
FAMILIES = [_DEV, _KLEIN]
