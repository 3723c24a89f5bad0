"""Text encoders that several families use, each cut to the part that is read."""

from typing import Any

import torch
import transformers
from torch import nn

from impasto.models.loader import Loader


def t5(loader: Loader, component: str, kind: Any = transformers.T5EncoderModel) -> Any:
    """The encoder half of a T5."""
    shared = {"embed_tokens.weight": "shared.weight"}
    return loader.text_encoder(lambda config: kind(config).encoder, component, renamed=shared)


def language_model(loader: Loader, depth: int | None = None, component: str = "text_encoder") -> Any:
    """A language model without a vision tower or an output layer.

    With a `depth`, it ends there, and its output is not normalised. A negative one counts from its end.
    """

    def build(config: Any) -> nn.Module:
        # In the config's own dtype, constants such as Gemma's embedding scale would be rounded.
        model = transformers.AutoModel.from_config(config.get_text_config(), dtype=torch.float32)
        if depth is not None and depth < len(model.layers):
            model.layers = model.layers[:depth]
            model.norm = nn.Identity()
        return model

    return loader.text_encoder(build, component)
