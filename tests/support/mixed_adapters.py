"""Batches whose requests each have their own list of adapters."""

from dataclasses import replace

import torch
from safetensors.torch import load_file

from tests.support.loras import matrices, random_lora, save_lora, stock_with
from tests.support.rank import Rank
from tests.support.requests import mixed_requests

# For each of `mixed_requests`: names and scales.
LISTS = [[("a", 1.0)], [("b", 0.8), ("a", -0.5)], [], [("b", 1.0)]]


class ListRank(Rank):
    """A rank whose requests take `loras`, as names and scales. It notes each forward's lists."""

    def __init__(self, folder, shelf, **settings):
        super().__init__(folder, lora_dir=shelf, **settings)
        self.forwards = []
        self.family.denoiser.register_forward_pre_hook(self._note)

    def job(self, name, loras=(), **request):
        job, found = super().job(name, **request), ()
        for lora, scale in loras:
            found += super().job(name, **request, lora={"name": lora, "scale": scale}).settings.loras
        return replace(job, settings=job.settings.derive(_loras=found))

    def _note(self, _, arguments):
        self.forwards.append({tuple((lora.name, lora.scale) for lora in row.loras) for row in arguments[0]})


def with_lists(family, lists=LISTS):
    pairs = zip(mixed_requests(family), lists, strict=True)
    return [request | dict(num_inference_steps=2, loras=own) for request, own in pairs]


def write_shelf(folder, pipe):
    """Two adapters of every linear layer, with different ranks. `b` has biases too, if all those layers do."""
    save_lora(random_lora(pipe), folder / "a.safetensors")
    bias = all(layer.bias is not None for layer in pipe.transformer.modules() if isinstance(layer, torch.nn.Linear))
    save_lora(random_lora(pipe, seed=1, ranks=(5, 1, 4), bias=bias), folder / "b.safetensors")
    return folder


def write_shelf_from_file(folder, checkpoint):
    """The same for a family that has no stock pipeline."""
    stored = load_file(checkpoint / "transformer/diffusion_pytorch_model.safetensors")
    for seed, name in enumerate("ab"):
        generator, weights = torch.Generator().manual_seed(seed), {}
        for key, weight in stored.items():
            if key.endswith(".weight") and weight.ndim == 2:
                layer = f"transformer.{key.removesuffix('.weight')}"
                down, up = matrices(*weight.shape, 2 + seed, generator)
                weights |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
        save_lora(weights, folder / f"{name}.safetensors")
    return folder


def stock_picture(folder, shelf, request, plain_stock):
    request = dict(request)
    loras = [(shelf / f"{name}.safetensors", scale, {}) for name, scale in request.pop("loras")]
    return stock_with(folder, request, *loras) if loras else plain_stock.pixels(**request)


def merged_picture(folder, shelf, request, **settings):
    """With the request's adapters merged into the weights at the start."""
    request = dict(request)
    loras = request.pop("loras")
    paths = [shelf / f"{name}.safetensors" for name, _ in loras]
    return Rank(folder, lora_path=paths, lora_scale=[scale for _, scale in loras], **settings).one(**request)
