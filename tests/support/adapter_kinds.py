"""Random adapters of every kind, each with the weights that it should give, worked out by hand.

A kind takes a weight, and returns its tensors by their suffixes and the weight at full strength.
"""

from functools import partial
from itertools import cycle

import torch

from impasto.weights.original_layouts import origins
from tests.support.loras import matrices
from tests.support.original_layout import to_original
from tests.support.stock import Stock

ALPHA = 3.0


def _pair(weight, generator, rank=2):
    return matrices(len(weight), weight[0].numel(), rank, generator)


def lora(weight, generator):
    down, up = _pair(weight, generator)
    tensors = {
        "lora_down.weight": down.view(2, *weight.shape[1:]),
        "lora_up.weight": up.view(*up.shape, *[1] * (weight.ndim - 2)),
        "alpha": torch.tensor(ALPHA),
    }
    return tensors, weight + (up @ down).view_as(weight) * ALPHA / 2


def loha(weight, generator):
    down, up = _pair(weight, generator)
    other_up, other_down = (torch.randn(each.shape, generator=generator) * 0.7 for each in (up, down))
    tensors = dict(hada_w1_a=up, hada_w1_b=down, hada_w2_a=other_up, hada_w2_b=other_down, alpha=torch.tensor(ALPHA))
    return tensors, weight + ((up @ down) * (other_up @ other_down)).view_as(weight) * ALPHA / 2


def lokr(weight, generator, whole):
    """Its grid has three rows where it can, so that the halves of two ranks cut through a block."""
    rows, columns = (next(n for n in (3, 4, 2, 1) if size % n == 0) for size in weight.shape[:2])
    grid = torch.randn(rows, columns, generator=generator) * 0.5
    down, up = matrices(len(weight) // rows, weight[0].numel() // columns, 2, generator)
    block = (
        dict(lokr_w2=(up @ down).view(len(up), -1, *weight.shape[2:])) if whole else dict(lokr_w2_a=up, lokr_w2_b=down)
    )
    difference = torch.kron(grid, up @ down).view_as(weight) * (1 if whole else ALPHA / 2)
    return dict(block, lokr_w1=grid, alpha=torch.tensor(ALPHA)), weight + difference


def full(weight, generator):
    difference = torch.randn(weight.shape, generator=generator) * 0.2 * weight.square().mean().sqrt()
    return {"diff": difference}, weight + difference


def dora(weight, generator, kind, dim):
    tensors, total = kind(weight, generator)
    norms = torch.linalg.vector_norm(total, dim=[other for other in range(total.ndim) if other != dim], keepdim=True)
    magnitudes = norms * (0.8 + 0.4 * torch.rand(norms.shape, generator=generator))
    return tensors | {"dora_scale": magnitudes}, total / norms * magnitudes


KINDS = [
    lora,
    partial(dora, kind=lora, dim=0),
    partial(lokr, whole=True),
    partial(dora, kind=lora, dim=1),
    loha,
    partial(dora, kind=partial(lokr, whole=False), dim=0),
    full,
]


def _adapt(weights, kinds, generator):
    """Tensors that change each of the weights, and the weights that they give."""
    tensors, changed, kinds = {}, {}, cycle(kinds)
    for key, weight in weights.items():
        layer, _, leaf = key.rpartition(".")
        kind = next(kinds) if leaf == "weight" and weight.ndim > 1 else full
        own, changed[key] = kind(weight, generator)
        if leaf in ("bias", "modulation"):
            tensors[f"{layer}.diff_{leaf[0]}"] = own["diff"]
        else:
            tensors |= {
                f"{layer if leaf in ('weight', 'scale') else key}.{suffix}": each for suffix, each in own.items()
            }
    return tensors, changed


def adapter_of_everything(pipe, components=("transformer",), original=True, kinds=KINDS, seed=0):
    """Changes every tensor, taking the kinds in turn. Returns its tensors, and each component's differences."""
    generator, tensors, differences = torch.Generator().manual_seed(seed), {}, {}
    for component in components:
        model = getattr(pipe, component)
        weights = {key: each.detach() for key, each in model.named_parameters()}
        weights = {key.replace("shared.", "encoder.embed_tokens."): each for key, each in weights.items()}
        architecture = type(model).__name__ if original else ""
        own, changed = _adapt(to_original(architecture, weights), kinds, generator)
        prefix = "diffusion_model" if original and component == "transformer" else component
        tensors |= {f"{prefix}.{key}": each for key, each in own.items()}
        differences[component] = {
            key: torch.cat([changed[origin.key][rows.start : rows.stop] for rows in origin.rows]) - weights[key]
            for key, origin in origins(architecture, {key: each.shape for key, each in weights.items()}).items()
        }
    return tensors, differences


@torch.no_grad()
def stock_plus(folder, request, differences, scale=1.0):
    """The stock pipeline's picture, with these added to its weights."""
    stock = Stock(folder)
    for component, own in differences.items():
        for key, difference in own.items():
            getattr(stock.pipe, component).get_parameter(key).add_(difference, alpha=scale)
    return stock.pixels(**request)
