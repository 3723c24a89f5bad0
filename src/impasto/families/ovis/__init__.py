"""Ovis-Image."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.ovis.settings import OvisSettings

FAMILIES = [
    FamilySpec(
        name="Ovis-Image",
        pipeline="OvisImagePipeline",
        implementation="impasto.families.ovis.stages:Ovis",
        settings=OvisSettings,
        chat_tokenizer="tokenizer",
        architecture=Architecture(name="Ovis-Image", signs=("single_transformer_blocks", "context_embedder_norm")),
        releases={"AIDC-AI/Ovis-Image-7B": Release(brand="ovis", named="ovis", facts=dict(blocks=6))},
    )
]
