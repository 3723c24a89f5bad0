"""MiniMax-H3."""

from math import prod

from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import FOR_REFERENCES, Checkpoint
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.minimax_h3 import original_names
from impasto.families.minimax_h3.settings import FEWEST_FRAMES, H3Settings


def _token_side(checkpoint: Checkpoint) -> int:
    return 2 * prod(checkpoint.config("vae")["spatial_downsample_factors"])


_ARCHITECTURE = Architecture(
    name="MiniMax-H3",
    signs=("audio_patch_proj|audio_proj_in", "token_refiner", "adaln_proj"),
    blocks="(?<!token_refiner\\.)blocks|transformer_blocks",
    original_layouts={
        "MiniMaxH3Transformer3DModel": original_names.TRANSFORMER,
        "AutoencoderKLMiniMaxH3": original_names.VAE,
    },
    named_transformers={"transformer": "fl2v", FOR_REFERENCES: "ref2v"},
)
FAMILIES = [
    FamilySpec(
        name="MiniMax-H3",
        pipeline="MiniMaxH3ModularPipeline",
        implementation="impasto.families.minimax_h3.stages:MiniMaxH3",
        settings=H3Settings,
        token_side=_token_side,
        inputs="0 to 9; and up to 3 videos and 3 recordings",
        warm_up=dict(num_frames=FEWEST_FRAMES, count_final_level=False),
        text=("text_encoder", "tokenizer", "processor"),
        text_encoder_sees=True,
        parts=("audio_vae", "audio_scheduler"),
        optional=("transformer", FOR_REFERENCES),
        architecture=_ARCHITECTURE,
        releases={"MiniMaxAI/MiniMax-H3": Release(brand="minimax", named="h3", facts=dict(blocks=50))},
    )
]
