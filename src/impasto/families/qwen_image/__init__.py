"""Qwen-Image, its editors, and the model that splits a picture into layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.catalog.architectures import Architecture, keys_like
from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.families import DEMO, FamilySpec
from impasto.catalog.original_names import Shapes
from impasto.catalog.releases import Release
from impasto.families.qwen_image.control_settings import CONTROLNET_SPEC
from impasto.families.qwen_image.settings import (
    QwenEditPlusSettings,
    QwenEditSettings,
    QwenLayeredSettings,
    QwenSettings,
)


class _QwenArchitecture(Architecture):
    """Its `zero_cond_t` changes no layer, so only ComfyUI's mark shows it, which other files of that model lack."""

    def facts_of_weights(self, shapes: Shapes) -> Facts:
        marked = {"zero_cond_t": True} if keys_like("__index_timestep_zero__", shapes) else {}
        return super().facts_of_weights(shapes) | marked

    def facts_of_config(self, config: Mapping[str, Any]) -> Facts:
        return super().facts_of_config(config) | {"zero_cond_t": bool(config.get("zero_cond_t"))}

    def describe_mismatch(self, fact: str, in_weights: object, in_config: object) -> str:
        if fact == "zero_cond_t":
            return "is marked as Qwen-Image-Edit-2511 or later; name that as its base model"
        return super().describe_mismatch(fact, in_weights, in_config)


def _token_side(checkpoint: Checkpoint) -> int:
    return 2 * 2 ** len(checkpoint.config("vae")["temperal_downsample"])


_FACTS = dict(blocks=60, use_additional_t_cond=False, zero_cond_t=False)
_GUIDED: dict[str, Any] = dict(negative_prompt=" ")

_IMAGE = FamilySpec(
    name="Qwen-Image",
    pipeline="QwenImagePipeline",
    implementation="impasto.families.qwen_image.stages:QwenImage",
    settings=QwenSettings,
    controlnet=CONTROLNET_SPEC,
    token_side=_token_side,
    architecture=_QwenArchitecture(
        name="Qwen-Image",
        signs=(r"transformer_blocks\.0\.img_mod\.1",),
        switches={"use_additional_t_cond": "addition_t_embedding"},
    ),
    releases={
        "Qwen/Qwen-Image": Release(
            brand="qwen",
            named="qwenimage",
            unless="edit|layered",
            facts=_FACTS,
            card=dict(height=1328, width=1328) | _GUIDED,
        ),
    },
    other_cards={DEMO: dict(height=128, width=128, num_inference_steps=20, negative_prompt="", true_cfg_scale=2.0)},
)
_EDIT = FamilySpec(
    name="Qwen-Image-Edit",
    pipeline="QwenImageEditPipeline",
    implementation="impasto.families.qwen_image.editing:QwenEdit",
    settings=QwenEditSettings,
    token_side=_token_side,
    inputs="1",
    warm_up=dict(input_resolution=256),
    parts=("processor",),
    architecture=_IMAGE.architecture,
    releases={
        "Qwen/Qwen-Image-Edit": Release(
            brand="qwen", named="imageedit", unless=r"edit(plus|2\d\d\d)", facts=_FACTS, card=_GUIDED
        ),
    },
)
_EDIT_PLUS = replace(
    _EDIT,
    name="Qwen-Image-Edit-2509",
    pipeline="QwenImageEditPlusPipeline",
    implementation="impasto.families.qwen_image.editing:QwenEditPlus",
    settings=QwenEditPlusSettings,
    inputs="1 to 10",
    releases={
        "Qwen/Qwen-Image-Edit-2509": Release(
            brand="qwen", named="2509|editplus", facts=_FACTS, card=_GUIDED | dict(num_inference_steps=40)
        ),
        "Qwen/Qwen-Image-Edit-2511": Release(
            brand="qwen",
            named=r"edit2(51\d|[6-9]\d\d)",
            facts=_FACTS | dict(zero_cond_t=True),
            card=_GUIDED | dict(num_inference_steps=40),
        ),
    },
)
_LAYERED = replace(
    _EDIT,
    name="Qwen-Image-Layered",
    pipeline="QwenImageLayeredPipeline",
    implementation="impasto.families.qwen_image.editing:QwenLayered",
    settings=QwenLayeredSettings,
    warm_up=dict(layers=1),
    releases={
        "Qwen/Qwen-Image-Layered": Release(
            brand="qwen",
            named="imagelayered",
            facts=_FACTS | dict(use_additional_t_cond=True),
            card=_GUIDED | dict(cfg_normalize=True, use_en_prompt=True),
        ),
    },
)
FAMILIES = [_IMAGE, _EDIT, _EDIT_PLUS, _LAYERED]
