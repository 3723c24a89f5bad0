"""LTX-2."""

from impasto.catalog.architectures import Architecture, BundledPart
from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.ltx2 import original_names
from impasto.families.ltx2.settings import LtxSettings


def _token_side(checkpoint: Checkpoint) -> int:
    return checkpoint.config("transformer")["vae_scale_factors"][1]


_ARCHITECTURE = Architecture(
    name="LTX-2",
    signs=("av_ca_a2v_gate_adaln_single|av_cross_attn_video_a2v_gate",),
    switches={"cross_attn_mod": "prompt_scale_shift_table"},  # since LTX-2.3
    original_layouts={"LTX2VideoTransformer3DModel": original_names.TRANSFORMER},
    renamings={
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
FAMILIES = [
    FamilySpec(
        name="LTX-2",
        pipeline="LTX2Pipeline",
        implementation="impasto.families.ltx2.stages:Ltx2",
        settings=LtxSettings,
        token_side=_token_side,
        warm_up=dict(num_frames=9),
        parts=("connectors", "audio_vae", "vocoder"),
        architecture=_ARCHITECTURE,
        releases={"Lightricks/LTX-2": Release(brand="ltx", named="ltx2", facts=dict(blocks=48))},
    )
]
