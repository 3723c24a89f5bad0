"""Works out which of the components that an index names are read, and so must be there."""

import logging
from dataclasses import replace

from impasto.catalog.checkpoint import BY_NOISE, INDEX, Checkpoint
from impasto.catalog.families import FamilySpec
from impasto.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_CLIP_VISION = ("image_encoder", "image_processor")  # as an optional pair, read only by a transformer with `image_dim`


def with_needed_components(checkpoint: Checkpoint, family: FamilySpec, name: str) -> Checkpoint:
    """Leaves out what is never read, and refuses a checkpoint that lacks anything else."""
    present = checkpoint.components()
    may_have_clip = set(_CLIP_VISION) <= set(family.optional)
    dependent = ("tokenizer_3", "prompt_upsampler_processor", *(_CLIP_VISION if may_have_clip else ()))
    chosen = [part for part in family.optional if part in present and part not in dependent]
    for part in chosen:
        if part not in checkpoint.replaced and not checkpoint.path(part).is_dir():
            raise CheckpointError(
                f"{checkpoint.path(part)} is missing; download the checkpoint again,"
                f" or run without it with --component-paths.{part} none"
            )
    needed = [checkpoint.denoiser, *chosen, *(part for part in family.components if part not in family.optional)]
    if "text_encoder_3" in chosen:
        needed.append("tokenizer_3")
    if "prompt_upsampler" in chosen:
        needed.append("prompt_upsampler_processor")
    if chosen and may_have_clip and checkpoint.config("transformer").get("image_dim"):
        needed += _CLIP_VISION
    if missing := [part for part in needed if part not in present and part not in checkpoint.implied]:
        raise CheckpointError(f"the {INDEX} of {name!r} names no {missing[0]}")

    unread = set(present) - set(needed)
    if wasted := sorted(unread & checkpoint.replaced.keys()):
        raise ConfigError(f"this {family.name} model never reads its {wasted[0]}, so it cannot be replaced")
    if checkpoint.has_two_stages and not set(BY_NOISE) <= set(present):
        logger.warning("This model has only its %s, which therefore runs every step", checkpoint.denoiser)
    return replace(checkpoint, left_out=checkpoint.left_out | unread)
