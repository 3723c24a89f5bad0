"""Random LoRA adapters for the tiny checkpoints, and the stock pipeline's picture with them."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.rank import Rank
from tests.support.stock import Stock, assert_same_picture, levels_apart


def matrices(outputs, inputs, rank, generator):
    down, up = (torch.randn(shape, generator=generator) for shape in ((rank, inputs), (outputs, rank)))
    return down * inputs**-0.5, up * 0.2 * rank**-0.5


def random_lora(pipe, components=("transformer",), seed=0, ranks=(2, 3), wanted=lambda name: True, bias=False):
    """In diffusers' own format, for every linear layer that is `wanted`."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for component in components:
        for index, (name, layer) in enumerate(getattr(pipe, component).named_modules(prefix=component)):
            if isinstance(layer, torch.nn.Linear) and wanted(name) and not name.endswith("text_projection"):
                down, up = matrices(*layer.weight.shape, ranks[index % len(ranks)], generator)
                weights |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
                if bias:
                    weights[f"{name}.lora_B.bias"] = 0.1 * torch.randn(len(up), generator=generator)
    return weights


def kohya_lora(shapes, seed=0):
    """With an alpha for each of these layers, given as names and (outputs, inputs)."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for index, (name, shape) in enumerate(shapes.items()):
        down, up = matrices(*shape, 4, generator)
        alpha = torch.tensor(6.0 + index)
        weights |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": alpha}
    return weights


def save_lora(weights, path, config=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path, config and {"lora_adapter_metadata": json.dumps(config)})
    return path


def stock_with(folder, request, *loras):
    """Each adapter is a file, its scale, and the loader's options."""
    stock = Stock(folder)
    for index, (path, _, options) in enumerate(loras):
        if hasattr(stock.pipe, "load_lora_weights"):
            stock.pipe.load_lora_weights(path.parent, weight_name=path.name, adapter_name=f"a{index}", **options)
        else:
            stock.pipe.transformer.load_lora_adapter(path.parent, weight_name=path.name, adapter_name=f"a{index}")
    adaptable = stock.pipe if hasattr(stock.pipe, "set_adapters") else stock.pipe.transformer
    adaptable.set_adapters([f"a{index}" for index in range(len(loras))], [scale for _, scale, _ in loras])
    return stock.pixels(**request)


def assert_applied_both_ways(folder, request, path, scale, expected):
    rank = Rank(folder, lora_dir=path.parent)
    plain = rank.one(**request)
    assert levels_apart(plain, expected) > 5
    assert_same_picture(rank.one(**request, lora={"name": path.name, "scale": scale}), expected)
    assert np.array_equal(rank.one(**request), plain)
    assert_same_picture(Rank(folder, lora_path=path, lora_scale=scale).one(**request), expected)


def both_ways(folder, path, request, scale=1.0, **settings):
    """The pictures with the adapter as a request's, and as a start-up one."""
    side = Rank(folder, lora_dir=path.parent, **settings).one(**request, lora={"name": path.name, "scale": scale})
    return side, Rank(folder, lora_path=path, lora_scale=scale, **settings).one(**request)
