"""Tells what a file of weights holds from its keys and shapes: in either layout, under any prefix, quantized or not."""

from impasto.catalog.architectures import Architecture, keys_like
from impasto.catalog.families import FamilySpec
from impasto.catalog.original_names import Shapes
from impasto.catalog.registry import installed

LORA = "a LoRA"
VAE = "a VAE"
CONTROLNET = "a ControlNet"
TEXT_ENCODER = "a text encoder"
UNET = "a Stable Diffusion UNet"
_ADAPTER = r"lora[_.](?:[AB]|down|up)|lokr_w1(?:_a)?|hada_w1_a|diff(?:_b|_m)?"
_OTHER_KINDS = {
    UNET: r"input_blocks\.0|down_blocks\.0\.resnets\.0\.time_emb_proj",
    TEXT_ENCODER: r"embed_tokens|token_embd|token_embedding|encoder\.block\.0\.layer",
    VAE: r"decoder\.(?:conv_in|conv1|register_tokens)|dec_in_proj",
}


def recognise(shapes: Shapes, expected: Architecture | None = None) -> Architecture | str | None:
    """The transformer that a file holds; or else what it holds, in words; or None for something unknown.

    The `expected` architecture is tried first, since one from another package may have a built-in one's signs too.
    """
    if 2 * len(keys_like(_ADAPTER, shapes)) > len(shapes):
        return LORA
    if any(family.controlnet and family.controlnet.matches(shapes) for family in installed().families.values()):
        return CONTROLNET
    architectures = installed().architectures
    for architecture in (expected, *architectures):
        if architecture and architecture.matches(shapes):
            return architecture
    accessories = {kind: sign for each in architectures for kind, sign in each.accessories.items()}
    return next((kind for kind, sign in (accessories | _OTHER_KINDS).items() if keys_like(sign, shapes)), None)


def encoder_places(shapes: Shapes, family: FamilySpec) -> list[str]:
    """The family's components that a text encoder's file may be. None of them, if it is of no kind they take."""
    if not family.comfy_encoders:
        return [family.text[0]]
    kinds = {"clip": r"embeddings\.token_embedding", "t5": r"encoder\.block\.0|enc\.blk\.0"}
    found = {kind for kind, sign in kinds.items() if keys_like(sign, shapes)}
    named = {component: {kind for kind in kinds if kind in name} for name, component in family.comfy_encoders.items()}
    return [component for component, own in named.items() if own & found or own == found]
