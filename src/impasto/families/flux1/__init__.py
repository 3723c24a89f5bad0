"""FLUX.1, and its editors Kontext and Fill."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.catalog.architectures import Architecture, keys_like
from impasto.catalog.checkpoint import Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.original_names import Shapes
from impasto.catalog.releases import Release
from impasto.families.flux1 import original_names
from impasto.families.flux1.control_settings import CONTROLNET_SPEC
from impasto.families.flux1.editing_settings import FillSettings, KontextSettings
from impasto.families.flux1.settings import Flux1Settings

_CHANNELS = 64
_FILL_CHANNELS = 384
_FILL_NAME = "(^|flux1?|dev)fill"


class _Flux1Architecture(Architecture):
    """Fill shows in the width of its first layer, unless a format packs that. Kontext shows only in its name."""

    def facts_of_weights(self, shapes: Shapes) -> Facts:
        facts = super().facts_of_weights(shapes)
        for key in keys_like(r"(img_in|x_embedder)\.weight$", shapes):
            if shapes[key][1:] in ((_CHANNELS,), (_FILL_CHANNELS,)):
                facts["in_channels"] = shapes[key][1]
        return facts

    def facts_of_config(self, config: Mapping[str, Any]) -> Facts:
        return super().facts_of_config(config) | {"in_channels": config.get("in_channels", _CHANNELS)}


_DEV_FACTS = dict(blocks=19, guidance_embeds=True, in_channels=_CHANNELS)

_FLUX1 = FamilySpec(
    name="FLUX.1",
    pipeline="FluxPipeline",
    implementation="impasto.families.flux1.stages:Flux1",
    settings=Flux1Settings,
    controlnet=CONTROLNET_SPEC,
    parts=("text_encoder_2", "tokenizer_2"),
    comfy_encoders=dict(clip_l="text_encoder", t5xxl="text_encoder_2"),
    architecture=_Flux1Architecture(
        name="FLUX.1",
        signs=(r"single_blocks\.0\.modulation|single_transformer_blocks", r"vector_in|time_text_embed\.text_embedder"),
        blocks="double_blocks|transformer_blocks",
        switches={"guidance_embeds": "guidance_in|guidance_embedder"},
        original_layouts={"FluxTransformer2DModel": original_names.TRANSFORMER},
        accessories={"FLUX.1 Redux's image adapter": "redux_down"},
        unserved=("Canny", "Depth", "Redux"),
    ),
    releases={
        "black-forest-labs/FLUX.1-dev": Release(
            brand="flux",
            named="dev",
            unless=f"kontext|{_FILL_NAME}",
            facts=_DEV_FACTS,
            card=dict(num_inference_steps=50),
        ),
        "black-forest-labs/FLUX.1-schnell": Release(
            brand="flux",
            named="schnell",
            facts=_DEV_FACTS | dict(guidance_embeds=False),
            distilled=True,
            card=dict(num_inference_steps=4, guidance_scale=0.0, max_sequence_length=256),
        ),
    },
)
_KONTEXT = replace(
    _FLUX1,
    name="FLUX.1 Kontext",
    pipeline="FluxKontextPipeline",
    implementation="impasto.families.flux1.editing:Kontext",
    settings=KontextSettings,
    inputs="0 to 2",
    controlnet=None,
    releases={
        "black-forest-labs/FLUX.1-Kontext-dev": Release(
            brand="flux", named="kontext", needs_evidence=True, facts=_DEV_FACTS
        )
    },
)
_FILL = replace(
    _KONTEXT,
    name="FLUX.1 Fill",
    pipeline="FluxFillPipeline",
    implementation="impasto.families.flux1.editing:Fill",
    settings=FillSettings,
    inputs="1; with a mask",
    releases={
        "black-forest-labs/FLUX.1-Fill-dev": Release(
            brand="flux", named=_FILL_NAME, needs_evidence=True, facts=_DEV_FACTS | dict(in_channels=_FILL_CHANNELS)
        )
    },
)
FAMILIES = [_FLUX1, _KONTEXT, _FILL]
