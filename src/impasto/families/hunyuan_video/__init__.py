"""HunyuanVideo 1.5, from text and from a picture."""

from dataclasses import replace
from typing import Any

from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.hunyuan_video import original_names
from impasto.families.hunyuan_video.guider import guider_of
from impasto.families.hunyuan_video.settings import (
    IMAGE_TO_VIDEO,
    HunyuanVideoSettings,
    checkpoint_defaults,
    token_side,
)


class _HunyuanVideoArchitecture(Architecture):
    """Its models have the same tensors, but for the step-distilled one. Their configs tell them apart."""

    def facts_of_checkpoint(self, checkpoint: Checkpoint) -> Facts:
        config = checkpoint.config("transformer")
        facts = super().facts_of_checkpoint(checkpoint) | {key: config.get(key) for key in ("task_type", "target_size")}
        guider = guider_of(checkpoint)
        if guider and checkpoint.denoiser not in checkpoint.replaced:  # or else it speaks of other weights
            facts["guided"] = guider.scale > 1
        return facts


_SIZES = {"480p": (640, 480, 848), "720p": (960, 720, 1280)}  # the `target_size`, and its height and width at 16:9


def _releases(*variants: str) -> dict[str, Release]:
    return {f"hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-{each}": _release(each) for each in variants}


def _release(variant: str) -> Release:
    """The release whose id ends so: a resolution, a task, and how it was distilled."""
    resolution, task, *distillation = variant.split("_")
    target_size, height, width = _SIZES[resolution]
    takes_few_steps = "step" in distillation
    card: dict[str, Any] = dict(height=height, width=width, guidance_scale=1.0 if distillation else 6.0)
    if takes_few_steps:
        card["num_inference_steps"] = 12
    words = [resolution, task, *distillation]
    release = Release(
        brand="hunyuanvideo",
        named="".join(f"(?=.*{word.removesuffix('ed')})" for word in words),
        facts=dict(
            blocks=54, use_meanflow=takes_few_steps, task_type=task, target_size=target_size, guided=not distillation
        ),
        distilled=bool(distillation),
        card=card,
    )
    if takes_few_steps:
        return release
    # The name of a more distilled release has all of this one's words too.
    return replace(release, unless="stepdistill" if distillation else "distill")


_TEXT_TO_VIDEO = FamilySpec(
    name="HunyuanVideo 1.5",
    pipeline="HunyuanVideo15Pipeline",
    other_pipelines=("HunyuanVideo15ModularPipeline",),
    implementation="impasto.families.hunyuan_video.stages:HunyuanVideo",
    settings=HunyuanVideoSettings,
    token_side=token_side,
    checkpoint_defaults=checkpoint_defaults,
    warm_up=dict(num_frames=5),
    text=("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"),
    optional=("guider", "image_encoder", "feature_extractor"),  # for a modular index
    chat_tokenizer="tokenizer",
    comfy_encoders={"qwen25_7b": "text_encoder", "byt5_small": "text_encoder_2"},
    encoder_types={"text_encoder": ("qwen2_5_vl_text", "qwen2_5_vl"), "image_encoder": ("siglip_vision_model",)},
    architecture=_HunyuanVideoArchitecture(
        name="HunyuanVideo 1.5",
        signs=("cond_type_embedding|cond_type_embed", "byt5_in|context_embedder_2", "vision_in|image_embedder"),
        blocks="double_blocks|transformer_blocks",
        switches={"use_meanflow": "time_r_in|timestep_embedder_r"},
        original_layouts={"HunyuanVideo15Transformer3DModel": original_names.TRANSFORMER},
        renamings={"AutoencoderKLHunyuanVideo15": original_names.VAE},
        unserved=("SR",),
    ),
    releases=_releases("480p_t2v", "720p_t2v", "480p_t2v_distilled"),
)
_IMAGE_TO_VIDEO = replace(
    _TEXT_TO_VIDEO,
    name="HunyuanVideo 1.5 image-to-video",
    pipeline=IMAGE_TO_VIDEO,
    other_pipelines=(),
    inputs="1",
    parts=("image_encoder", "feature_extractor"),
    optional=("guider",),
    releases=_releases("480p_i2v", "720p_i2v", "480p_i2v_distilled", "720p_i2v_distilled", "480p_i2v_step_distilled"),
)
FAMILIES = [_TEXT_TO_VIDEO, _IMAGE_TO_VIDEO]
