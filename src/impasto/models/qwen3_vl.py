"""Qwen3-VL, whose hidden states several families read as a prompt's features."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from impasto.models.loader import Loader
from impasto.models.qwen_vl import QwenVl
from impasto.tensors import to_device


class Qwen3Vl(nn.Module):
    """The language model up to hidden state `depth`, with its vision tower only if it `sees`.

    Hidden states are numbered as in transformers: 0 is the embedding, and n is what layer n gives. That of the model's
    last layer is normalised, as there, unless `normalises` is off.
    """

    plain = staticmethod(QwenVl.plain)

    def __init__(self, loader: Loader, depth: int | None = None, sees: bool = False, normalises: bool = True) -> None:
        super().__init__()

        def build(config: Any) -> nn.Module:
            model: Any = transformers.Qwen3VLModel(config)
            language = model.language_model
            is_cut = depth is not None and depth < len(language.layers)
            if is_cut:
                language.layers = language.layers[:depth]
            if is_cut or not normalises:
                language.norm = nn.Identity()
            if not sees:
                model.visual = None
            return model

        movable = ["language_model.", "visual."] if sees else ["language_model."]
        self.stock = loader.text_encoder(build, movable=movable)
        self.depth = len(self.stock.language_model.layers)
        self._device = loader.device

    def forward(self, inputs: Mapping[str, Tensor], layers: Sequence[int] = ()) -> Tensor:
        """The hidden states of `layers`, or else the deepest: (tokens, layers, width).

        `inputs` are the stock model's arguments for one prompt, on the host.
        """
        layers = layers or [self.depth]
        on_device = {name: to_device(values, self._device) for name, values in inputs.items()}
        needs_others = set(layers) != {self.depth}
        output = self.stock(**on_device, use_cache=False, output_hidden_states=needs_others)
        states = [output.last_hidden_state if layer == self.depth else output.hidden_states[layer] for layer in layers]
        return torch.stack(states, dim=2)[0]
