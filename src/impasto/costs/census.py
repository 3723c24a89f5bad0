"""The counts of a model that its costs follow from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Self

from impasto.catalog.checkpoint import CONTROLNET, DENOISERS
from impasto.catalog.model import Model

# A usual transformer, which supplies what a checkpoint's files do not say.
_BLOCK_SQUARES = 12  # a block's weights, in squares of the width: four for attention, and eight for the feed-forward
_WIDTH_PER_BLOCK = 96
_HEADS = 24
_VAE_SHARE = 1 / 40  # of a model's weights

_DEPTH_KEYS = ("num_layers", "num_single_layers", "n_layers", "num_hidden_layers")  # in a transformer's config
_DECODERS = ("vae", "audio_vae", "vocoder")


@dataclass(frozen=True)
class Census:
    """A model's sizes. `worker/census.py` counts them exactly, which takes seconds; the engine estimates them."""

    item_bytes: int  # of one weight
    heads: int
    width: int
    blocks: int
    attentions: int  # self-attentions in one forward
    sums: int  # all-reduces of the picture's tokens in one forward, under tensor parallelism
    tensor_collectives: int  # those, and the small ones
    active_weights: int  # that one token is multiplied by
    context_weights: int  # that make the keys of a cross-attention; zero where the text joins the picture's tokens
    expert_choices: int
    denoisers: int  # of which a step runs one
    denoiser_bytes: int
    denoiser_unsplit_bytes: int  # the part that every tensor rank holds whole
    expert_bytes: int  # also a part of the denoiser
    block_bytes: int  # of the largest
    text_bytes: int  # of the encoder stage
    text_unsplit_bytes: int
    vae_bytes: int  # of the decoder stage
    vae_weights: int
    modulation_bytes: int = 0  # the part of the denoiser that runs once for many steps
    shares_modulation: bool = False  # requests share its results, so on a GPU it waits in the host's memory
    control_residuals: int = 0  # tensors of (tokens, width) that a ControlNet holds during a step

    @classmethod
    def estimate(cls, model: Model, item_bytes: int) -> Self:
        """The census that a family's config and its files' headers give, with usual blocks. It needs no torch."""
        checkpoint = model.checkpoint
        sizes = checkpoint.config("transformer")
        heads = sizes[model.family.heads_key]
        width = _width(sizes, heads)
        blocks = sum(_number(sizes, key) for key in _DEPTH_KEYS)
        if not width or not blocks:
            return cls.guess(model.parameters, item_bytes)
        residuals = control_residuals(model)
        if not model.parameters:  # the weights are random, and there may be no files
            return replace(cls._of_usual_blocks(item_bytes, heads, width, blocks), control_residuals=residuals)
        stored = {name: checkpoint.count_parameters(name) for name in checkpoint.weighted_components()}
        denoisers = [weights for name, weights in stored.items() if name in DENOISERS]
        vae = sum(weights for name, weights in stored.items() if name in _DECODERS)
        controlnet = stored.get(CONTROLNET, 0)
        text = model.parameters - sum(denoisers) - controlnet - vae
        census = cls._of_usual_blocks(item_bytes, heads, width, blocks, denoisers, text, vae)
        denoiser_bytes = census.denoiser_bytes + controlnet * item_bytes
        return replace(census, denoiser_bytes=denoiser_bytes, control_residuals=residuals)

    @classmethod
    def guess(cls, parameters: int, item_bytes: int) -> Self:
        """The census of a usual transformer with so many parameters, for a model of which no more is known."""
        blocks = max(1, round((parameters / _BLOCK_SQUARES / _WIDTH_PER_BLOCK**2) ** (1 / 3)))
        width = max(1, round((parameters / _BLOCK_SQUARES / blocks) ** (1 / 2)))
        return cls._of_usual_blocks(item_bytes, _HEADS, width, blocks)

    @classmethod
    def _of_usual_blocks(
        cls,
        item_bytes: int,
        heads: int,
        width: int,
        blocks: int,
        denoisers: Sequence[int] = (),
        text: int = 0,
        vae: int = 0,
    ) -> Self:
        """The last three are counts of weights. An encoder that is not counted is taken to equal the denoiser."""
        active = _BLOCK_SQUARES * width**2 * blocks
        denoisers = denoisers or [active]
        text = text or active
        vae = vae or ceil(active * _VAE_SHARE)
        return cls(
            item_bytes=item_bytes,
            heads=heads,
            width=width,
            blocks=blocks,
            attentions=blocks,
            sums=2 * blocks,
            tensor_collectives=2 * blocks,
            active_weights=active,
            context_weights=0,
            expert_choices=0,
            denoisers=len(denoisers),
            denoiser_bytes=sum(denoisers) * item_bytes,
            denoiser_unsplit_bytes=0,
            expert_bytes=0,
            block_bytes=max(denoisers) // blocks * item_bytes,
            text_bytes=text * item_bytes,
            text_unsplit_bytes=0,
            vae_bytes=vae * item_bytes,
            vae_weights=vae,
        )


def control_residuals(model: Model) -> int:
    """How many residuals the model's ControlNet makes in a step; none if it has no ControlNet."""
    spec = model.family.controlnet
    return spec.residuals(model.checkpoint.config(CONTROLNET)) if spec and model.has_controlnet else 0


def _width(sizes: dict[str, Any], heads: int) -> int:
    """The width of a transformer's tokens by its config, or zero if that has none of the usual keys."""
    return _number(sizes, "dim") or _number(sizes, "hidden_size") or heads * _number(sizes, "attention_head_dim")


def _number(sizes: dict[str, Any], key: str) -> int:
    """A size in a config, or zero if it is missing or is something else, such as a list with one for each level."""
    value = sizes.get(key)
    return value if isinstance(value, int) else 0
