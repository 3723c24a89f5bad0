"""FLUX 3 Image Klein: the base model, and the one that is distilled to 16 steps."""

from dataclasses import replace

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import UNDISTILLED, Release
from impasto.families.flux3 import original_names
from impasto.families.flux3.settings import UPSAMPLER, UPSAMPLER_PROCESSOR, Flux3DistilledSettings, Flux3Settings

_BASE = FamilySpec(
    name="FLUX 3",
    pipeline="Flux3ModularPipeline",
    implementation="impasto.families.flux3.stages:Flux3",
    settings=Flux3Settings,
    inputs="0 to 10",
    warm_up=dict(enable_prompt_rewrite=False),
    optional=(UPSAMPLER, UPSAMPLER_PROCESSOR),
    implied={"scheduler": dict(_class_name="FlowMatchEulerDiscreteScheduler", shift=6.93)},
    chat_tokenizer="tokenizer",
    encoder_types={"text_encoder": ("qwen3_vl",), UPSAMPLER: ("qwen3_5",)},
    architecture=Architecture(
        name="FLUX 3",
        signs=("early_stream_modulations",),
        blocks="single_blocks|single_transformer_blocks",
        blocks_key="num_single_layers",
        switches={"flow_map": "ref_time_in|target_timestep_embedder"},
        original_layouts={"Flux3Transformer2DModel": original_names.TRANSFORMER},
    ),
    releases={
        "black-forest-labs/flux-3-image-klein-base": Release(
            brand="klein", named=UNDISTILLED, facts=dict(blocks=28, flow_map=False)
        ),
    },
)
_DISTILLED = replace(
    _BASE,
    name="FLUX 3 distilled",
    pipeline="Flux3DistilledModularPipeline",
    implementation="impasto.families.flux3.stages:Flux3Distilled",
    settings=Flux3DistilledSettings,
    releases={
        "black-forest-labs/flux-3-image-klein": Release(
            brand="klein",
            named="klein|distill",
            unless=UNDISTILLED,
            facts=dict(blocks=28, flow_map=True),
            distilled=True,
        ),
    },
)
FAMILIES = [_BASE, _DISTILLED]
