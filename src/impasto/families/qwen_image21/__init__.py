"""Qwen-Image 2.1 and its Turbo, which both draw and edit, with transparency."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.original_names import OriginalLayout, Shapes
from impasto.catalog.releases import Release
from impasto.families.qwen_image21.settings import TOKEN_SIDE, TURBO_STEPS, QwenImage21Settings, sample_sigmas
from impasto.families.wan.original_names import WAN_22_VAE


class _ComfyLayout(OriginalLayout):
    """Its closing modulation has a scale and no shift, so there are no halves to swap."""

    def has_swapped_halves(self, key: str, original: str, shapes: Shapes) -> bool:
        return False


class _QwenImage21Architecture(Architecture):
    """Turbo has the base model's layers. Only its index tells it apart, which says nothing of other weights."""

    def facts_of_checkpoint(self, checkpoint: Checkpoint) -> Facts:
        facts = super().facts_of_checkpoint(checkpoint)
        if checkpoint.denoiser in checkpoint.replaced:
            return facts
        return facts | {"sample_sigmas": sample_sigmas(checkpoint) is not None}


def _token_side(checkpoint: Checkpoint) -> int:
    return TOKEN_SIDE


_MLP = "transformer_blocks.#.img_mlp"
_FUSED_MLP = {f"{_MLP}.gate_layer": f"{_MLP}.gate_up", f"{_MLP}.proj": f"{_MLP}.gate_up"}

FAMILIES = [
    FamilySpec(
        name="Qwen-Image-2.1",
        pipeline="QwenImage21Pipeline",
        other_pipelines=("QwenImage21ModularPipeline", "QwenImage21TurboModularPipeline"),
        implementation="impasto.families.qwen_image21.stages:QwenImage21",
        settings=QwenImage21Settings,
        token_side=_token_side,
        inputs="0 to 10",
        text_encoder_sees=True,
        text=("text_encoder", "processor"),
        encoder_types={"text_encoder": ("qwen3_vl",)},
        architecture=_QwenImage21Architecture(
            name="Qwen-Image-2.1",
            signs=(r"txt_in\.text_norm",),
            original_layouts={"QwenImage21Transformer2DModel": _ComfyLayout(_FUSED_MLP)},
            renamings={"AutoencoderKLQwenImage21": WAN_22_VAE},
        ),
        releases={
            "Qwen/Qwen-Image-2.1": Release(
                brand="qwen", named="(qwen|image)21", unless="turbo", facts=dict(blocks=32, sample_sigmas=False)
            ),
            "Qwen/Qwen-Image-2.1-Turbo": Release(
                brand="qwen",
                named="turbo",
                facts=dict(blocks=32, sample_sigmas=True),
                distilled=True,
                card=dict(num_inference_steps=TURBO_STEPS),
            ),
        },
    )
]
