"""LongCat-Image and its editor."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.longcat import original_names
from impasto.families.longcat.settings import LongCatEditSettings, LongCatSettings

_ARCHITECTURE = Architecture(
    name="LongCat-Image",
    signs=("single_transformer_blocks", r"time_embed\.timestep_embedder"),
    original_layouts={"LongCatImageTransformer2DModel": original_names.TRANSFORMER},
)
FAMILIES = [
    FamilySpec(
        name="LongCat-Image",
        pipeline="LongCatImagePipeline",
        implementation="impasto.families.longcat.stages:LongCat",
        settings=LongCatSettings,
        warm_up=dict(enable_prompt_rewrite=False),
        parts=("text_processor",),
        architecture=_ARCHITECTURE,
        releases={
            "meituan-longcat/LongCat-Image": Release(
                brand="longcat",
                named="longcatimage",
                unless="edit",
                facts=dict(blocks=10),
                card=dict(height=768, width=1344, guidance_scale=4.0),
            ),
        },
    ),
    FamilySpec(
        name="LongCat-Image-Edit",
        pipeline="LongCatImageEditPipeline",
        implementation="impasto.families.longcat.stages:LongCatEdit",
        settings=LongCatEditSettings,
        inputs="1",
        parts=("text_processor",),
        architecture=_ARCHITECTURE,
        releases={"meituan-longcat/LongCat-Image-Edit": Release(brand="longcat", named="edit", facts=dict(blocks=10))},
    ),
]
