"""OmniGen2."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.omnigen2.settings import OmniGen2Settings

FAMILIES = [
    FamilySpec(
        name="OmniGen2",
        pipeline="OmniGen2Pipeline",
        implementation="impasto.families.omnigen2.stages:OmniGen2",
        settings=OmniGen2Settings,
        has_stock_pipeline=False,
        inputs="0 to 5",
        text=("mllm", "processor"),
        chat_tokenizer="processor",
        encoder_types={"mllm": ("qwen2_5_vl", "qwen2_5_vl_text", "qwen2")},  # only the language model is read
        architecture=Architecture(name="OmniGen2", signs=("ref_image_patch_embedder",), blocks="layers"),
        releases={"OmniGen2/OmniGen2": Release(brand="omnigen", named="omnigen2", facts=dict(blocks=32))},
    )
]
