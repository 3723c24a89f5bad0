"""LTX-2, LTX-2.3 and LTX-2.5."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from impasto.catalog.architectures import Architecture, BundledPart, keys_like
from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.original_names import Shapes
from impasto.catalog.releases import Release
from impasto.families.ltx2 import extras, original_names
from impasto.families.ltx2.settings import DISTILLED_SIGMAS, UNGUIDED, LtxSettings


def _token_side(checkpoint: Checkpoint) -> int:
    return checkpoint.config("transformer")["vae_scale_factors"][1]


class _LtxArchitecture(Architecture):
    """LTX-2.5 is known by its feed-forward layers, which have no bias."""

    def facts_of_weights(self, shapes: Shapes) -> Facts:
        facts = super().facts_of_weights(shapes)
        if keys_like(r"transformer_blocks\.0\.ff\.net\.2\.weight", shapes):
            facts["ff_bias"] = bool(keys_like(r"transformer_blocks\.0\.ff\.net\.2\.bias", shapes))
        return facts

    def facts_of_config(self, config: Mapping[str, Any]) -> Facts:
        return super().facts_of_config(config) | {"ff_bias": config.get("ff_bias", True)}

    def facts_of_checkpoint(self, checkpoint: Checkpoint) -> Facts:
        return super().facts_of_checkpoint(checkpoint) | {"distilled": checkpoint.is_distilled}


_ARCHITECTURE = _LtxArchitecture(
    name="LTX-2",
    signs=("av_ca_a2v_gate_adaln_single|av_cross_attn_video_a2v_gate",),
    switches={"cross_attn_mod": "prompt_scale_shift_table"},  # since LTX-2.3
    original_layouts={"LTX2VideoTransformer3DModel": original_names.TRANSFORMER},
    renamings={
        "AutoencoderKLLTX2Video": original_names.VAE,
        "LTX2Vocoder": original_names.VOCODER,
        "LTX2VocoderWithBWE": original_names.VOCODER,
        "LTX2TextConnectors": original_names.CONNECTORS,
    },
    bundled=(
        BundledPart("audio_vae", r"audio_vae\."),
        BundledPart("vocoder", r"vocoder\."),
        # Files of the transformer alone often carry the connectors along, without their projection.
        BundledPart(
            "connectors",
            r"text_embedding_projection\.|(.*\.)?(video|audio)_embeddings_connector\.",
            whole_if="text_embedding_projection.",
        ),
    ),
)


def _full(base: str, **facts: Any) -> Release:
    return Release(
        brand="ltx", named="ltx2", unless="distill", facts=dict(facts, blocks=48, distilled=False), base=base
    )


def _distilled(full: Release) -> Release:
    """The distilled twin of a release, with which it shares all but the transformer."""
    card = dict(UNGUIDED, num_inference_steps=len(DISTILLED_SIGMAS))
    facts = full.facts | dict(distilled=True)
    return replace(full, named="ltx2.*distill|ltx25$", unless="(?!)", facts=facts, distilled=True, card=card)


_LTX_2 = _full("Lightricks/LTX-2", cross_attn_mod=False, ff_bias=True)
_LTX_2_3 = _full("diffusers/LTX-2.3-Diffusers", cross_attn_mod=True, ff_bias=True)
_LTX_2_5 = _full("Lightricks/LTX-2.5-Diffusers", cross_attn_mod=True, ff_bias=False)
FAMILIES = [
    FamilySpec(
        name="LTX-2",
        pipeline="LTX2Pipeline",
        other_pipelines=("LTX2ImageToVideoPipeline", "LTX2ModularPipeline", extras.MODULAR_2_5),
        implementation="impasto.families.ltx2.stages:Ltx2",
        settings=LtxSettings,
        token_side=_token_side,
        inputs="0 to 1",
        warm_up=dict(num_frames=9),
        parts=("connectors", "audio_vae", "vocoder"),
        extras=extras.NAMES,
        with_extras=extras.with_extras,
        recipes={name: dict(two_stage=recipe.two_stage) for name, recipe in extras.RECIPES.items()},
        architecture=_ARCHITECTURE,
        releases={
            "Lightricks/LTX-2": _LTX_2,
            "rootonchair/LTX-2-19b-distilled": _distilled(_LTX_2),
            "diffusers/LTX-2.3-Diffusers": _LTX_2_3,
            "diffusers/LTX-2.3-Distilled-Diffusers": _distilled(_LTX_2_3),
            "Lightricks/LTX-2.5-Diffusers": _distilled(_LTX_2_5),
            "Lightricks/LTX-2.5-Diffusers/transformer_full": replace(_LTX_2_5, unless="distill|ltx25$"),
        },
    )
]
