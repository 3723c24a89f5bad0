"""FLUX.1."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.flux1 import original_names
from impasto.families.flux1.control_settings import CONTROLNET_SPEC
from impasto.families.flux1.settings import Flux1Settings

_ARCHITECTURE = Architecture(
    name="FLUX.1",
    signs=(r"single_blocks\.0\.modulation|single_transformer_blocks", r"vector_in|time_text_embed\.text_embedder"),
    blocks="double_blocks|transformer_blocks",
    switches={"guidance_embeds": "guidance_in|guidance_embedder"},
    original_layouts={"FluxTransformer2DModel": original_names.TRANSFORMER},
    accessories={"FLUX.1 Redux's image adapter": "redux_down"},
    unserved=("Kontext", "Fill", "Canny", "Depth", "Redux"),
)
FAMILIES = [
    FamilySpec(
        name="FLUX.1",
        pipeline="FluxPipeline",
        implementation="impasto.families.flux1.stages:Flux1",
        settings=Flux1Settings,
        controlnet=CONTROLNET_SPEC,
        parts=("text_encoder_2", "tokenizer_2"),
        comfy_encoders=dict(clip_l="text_encoder", t5xxl="text_encoder_2"),
        architecture=_ARCHITECTURE,
        releases={
            "black-forest-labs/FLUX.1-dev": Release(
                brand="flux",
                named="dev",
                facts=dict(blocks=19, guidance_embeds=True),
                card=dict(num_inference_steps=50),
            ),
            "black-forest-labs/FLUX.1-schnell": Release(
                brand="flux",
                named="schnell",
                facts=dict(blocks=19, guidance_embeds=False),
                distilled=True,
                card=dict(num_inference_steps=4, guidance_scale=0.0, max_sequence_length=256),
            ),
        },
    )
]
