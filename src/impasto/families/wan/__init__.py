"""Wan 2.1 and 2.2, from text and from a picture; and VACE, which a video, a mask and references steer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.catalog.architectures import Architecture, keys_like
from impasto.catalog.checkpoint import INDEX, Checkpoint, Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.original_names import Shapes
from impasto.catalog.releases import Release
from impasto.families.wan import original_names
from impasto.families.wan.settings import WanSettings
from impasto.families.wan.vace_settings import VaceSettings


class _WanArchitecture(Architecture):
    """Its models also differ in their input channels, and in what their index says."""

    def facts_of_weights(self, shapes: Shapes) -> Facts:
        facts = super().facts_of_weights(shapes)
        for key in keys_like(r"patch_embedding\.weight$", shapes):
            if len(shapes[key]) == 5:
                facts["in_channels"] = shapes[key][1]
        return facts

    def facts_of_config(self, config: Mapping[str, Any]) -> Facts:
        facts = super().facts_of_config(config)
        if config.get("in_channels") is not None:
            facts["in_channels"] = config["in_channels"]
        return facts

    def facts_of_checkpoint(self, checkpoint: Checkpoint) -> Facts:
        expands = bool(checkpoint.read(INDEX).get("expand_timesteps"))
        of_index = dict(two_stages=checkpoint.has_two_stages, expand_timesteps=expands)
        return of_index | super().facts_of_checkpoint(checkpoint)


def wan_token_side(checkpoint: Checkpoint) -> int:
    return 2 * checkpoint.config("vae").get("scale_factor_spatial", 8)


_WAN_22 = "wan22|a14b|(high|low)noise"
_ONLY_I2V = "(?<!t)i2v"
_T2V = dict(blocks=40, in_channels=16, two_stages=False, image_dim=False, expand_timesteps=False, vace_layers=False)
_I2V = _T2V | dict(in_channels=36, image_dim=True)
_VACE = _T2V | dict(vace_layers=True)

_TEXT_TO_VIDEO = FamilySpec(
    name="Wan",
    pipeline="WanPipeline",
    implementation="impasto.families.wan.stages:Wan",
    settings=WanSettings,
    token_side=wan_token_side,
    inputs="none; TI2V-5B: 0 or 1",
    warm_up=dict(num_frames=5),
    optional=("transformer", "transformer_2", "image_encoder", "image_processor"),
    takes_any_flow_scheduler=True,
    architecture=_WanArchitecture(
        name="Wan",
        signs=(r"head\.modulation|condition_embedder\.time_proj", "patch_embedding"),
        blocks="blocks",
        switches={"image_dim": "img_emb|image_embedder", "vace_layers": "vace_blocks"},
        original_layouts={
            "WanTransformer3DModel": original_names.TRANSFORMER,
            "WanVACETransformer3DModel": original_names.VACE_TRANSFORMER,
        },
        renamings={"UMT5Stack": original_names.WAN_TEXT_ENCODER, "AutoencoderKLWan": original_names.WAN_22_VAE},
        unserved=("Animate",),
    ),
    releases={
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": Release(
            brand="wan", named="13b", unless=_ONLY_I2V, facts=_T2V | dict(blocks=30)
        ),
        "Wan-AI/Wan2.1-T2V-14B-Diffusers": Release(brand="wan", named="wan21", unless=f"13b|{_ONLY_I2V}", facts=_T2V),
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers": Release(
            brand="wan",
            named=_WAN_22,
            unless="i2v|5b",
            facts=_T2V | dict(two_stages=True),
            card=dict(height=720, width=1280, num_inference_steps=40, guidance_scale=4.0, guidance_scale_2=3.0),
        ),
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers": Release(
            brand="wan",
            named="ti2v|5b",
            unless="14b",
            facts=_T2V | dict(blocks=30, in_channels=48, expand_timesteps=True),
            card=dict(height=704, width=1280, num_frames=121, fps=24.0),
        ),
    },
)
_IMAGE_TO_VIDEO = replace(
    _TEXT_TO_VIDEO,
    name="Wan image-to-video",
    pipeline="WanImageToVideoPipeline",
    inputs="1; Wan2.2: 1 or 2",
    releases={
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": Release(
            brand="wan", named="480p", unless=_WAN_22, facts=_I2V, shift=3.0
        ),
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": Release(
            brand="wan", named="720p", unless=_WAN_22, facts=_I2V, shift=5.0, card=dict(height=720, width=1280)
        ),
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers": Release(
            brand="wan",
            named=_WAN_22,
            unless="t2v|5b",
            facts=_I2V | dict(two_stages=True, image_dim=False),
            card=dict(num_inference_steps=40, guidance_scale=3.5),
        ),
    },
)
_STEERED = replace(
    _TEXT_TO_VIDEO,
    name="Wan VACE",
    pipeline="WanVACEPipeline",
    implementation="impasto.families.wan.vace_stages:Vace",
    settings=VaceSettings,
    inputs="0 to 10",
    optional=("transformer", "transformer_2"),
    releases={
        "Wan-AI/Wan2.1-VACE-1.3B-diffusers": Release(
            brand="wan", named="vace.*13b|13b.*vace", facts=_VACE | dict(blocks=30)
        ),
        "Wan-AI/Wan2.1-VACE-14B-diffusers": Release(brand="wan", named="vace", unless=f"13b|{_WAN_22}", facts=_VACE),
        # Its makers' own repository, alibaba-pai/Wan2.2-VACE-Fun-A14B, is not in the diffusers layout.
        "linoyts/Wan2.2-VACE-Fun-14B-diffusers": Release(
            brand="wan", named=f"vace.*({_WAN_22})|({_WAN_22}).*vace", facts=_VACE | dict(two_stages=True)
        ),
    },
)
FAMILIES = [_TEXT_TO_VIDEO, _IMAGE_TO_VIDEO, _STEERED]
