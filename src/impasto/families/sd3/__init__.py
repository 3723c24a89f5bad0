"""Stable Diffusion 3 and 3.5."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.sd3 import original_names
from impasto.families.sd3.settings import Sd3Settings

_BRAND = "sd3|stablediffusion3"
_ARCHITECTURE = Architecture(
    name="Stable Diffusion 3",
    signs=(r"joint_blocks\.0\.context_block|transformer_blocks\.0\.norm1_context", r"joint_blocks|pos_embed\.proj"),
    blocks="joint_blocks|transformer_blocks",
    switches={"qk_norm": "ln_q|norm_q"},
    original_layouts={"SD3Transformer2DModel": original_names.TRANSFORMER},
)
_RELEASES = {
    "stabilityai/stable-diffusion-3-medium-diffusers": Release(
        brand=_BRAND, named="3medium", unless="35", facts=dict(blocks=24, qk_norm=False)
    ),
    "stabilityai/stable-diffusion-3.5-medium": Release(
        brand=_BRAND,
        named="35m",
        unless="large",
        facts=dict(blocks=24, qk_norm=True),
        card=dict(num_inference_steps=40, guidance_scale=4.5),
    ),
    "stabilityai/stable-diffusion-3.5-large": Release(
        brand=_BRAND, named="35l", unless="turbo", facts=dict(blocks=38, qk_norm=True), card=dict(guidance_scale=3.5)
    ),
    "stabilityai/stable-diffusion-3.5-large-turbo": Release(
        brand=_BRAND,
        named="turbo",
        unless="medium",
        facts=dict(blocks=38, qk_norm=True),
        distilled=True,
        card=dict(num_inference_steps=4, guidance_scale=0.0),
    ),
}
FAMILIES = [
    FamilySpec(
        name="Stable Diffusion 3",
        pipeline="StableDiffusion3Pipeline",
        implementation="impasto.families.sd3.stages:Sd3",
        settings=Sd3Settings,
        parts=("text_encoder_2", "tokenizer_2"),
        optional=("text_encoder_3", "tokenizer_3"),
        comfy_encoders=dict(clip_l="text_encoder", clip_g="text_encoder_2", t5xxl="text_encoder_3"),
        architecture=_ARCHITECTURE,
        releases=_RELEASES,
    )
]
