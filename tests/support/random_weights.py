"""Random weights that keep every part of a tiny model audible. Each depends only on its name."""

import re
import zlib

import torch

# Gains on "family/component.parameter" names; the first match wins and the rest get 1. Text paths
# are boosted so that a short prompt is heard over hundreds of unmasked padding tokens.
GAINS = {
    r"\.norm_added_k\.": 3.0,
    r"\.attn2\.norm_k\.": 2.5,
    r"\.norm_(added_)?[qk]\.": 1.5,
    r"\.add_v_proj\.|\.attn2\.to_v\.|/connectors\..*\.to_v\.": 4.0,
    r"\.language_model\..*\.(o|down)_proj\.": 0.3,  # or a deep encoder blurs all tokens into one
    r"^qwen.*/vae\.encoder\.conv_out\.": 8.0,  # the input image must outweigh latents_mean
    r"^qwen.*/vae\.decoder\.conv_out\.": 1.1,  # one frame meets only a third of a causal kernel
    r"^dreamid.*/vocoder\..*convs2.*weight_g": 0.2,  # or its residual blocks saturate the sound
    r"^dreamid.*/vocoder\..*weight_g": 0.9,
    r"^minimax.*/audio_vae\..*convs2.*weight_g": 0.2,
    r"^minimax.*/audio_vae\.decoder\..*weight_g": 0.7,
    r"^hunyuan.*_layernorm\.": 1.5,
    r"/vae\.decoder\.conv_out\.": 0.6,  # good contrast, little clipping
}
# Norms that add one to their weight. Drawn like others, they would make attention six times as sharp, and chaotic.
_STORED_LESS_ONE = re.compile(r"^krea2.*/transformer\..*norm")


def randomise(model: torch.nn.Module, prefix: str) -> None:
    """Redraw all weights and latent statistics: default inits leave gates shut and scalings inert."""
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, tensor in [*model.named_parameters(prefix), *model.named_buffers(prefix)]:
        leaf = name.rpartition(".")[2]
        gain = next((value for pattern, value in GAINS.items() if re.search(pattern, name)), 1.0)
        if leaf in ("running_mean", "latents_mean", "data_mean"):
            mean, std = 0.0, 0.3
        elif leaf in ("running_var", "latents_std", "data_std"):
            mean, std = 1.5, 0.2
        elif not isinstance(tensor, torch.nn.Parameter):
            continue
        elif id(tensor) in embeddings or leaf.endswith(("pad_token", "registers")):
            mean, std = 0.0, gain
        elif leaf in ("bias", "learnable_gain", "alpha", "beta"):
            mean, std = 0.0, 0.05
        elif leaf in ("gamma", "weight_g") or tensor.ndim <= 1:  # norm scales
            mean, std = gain - 1 if _STORED_LESS_ONE.search(name) else gain, 0.1
        else:
            mean, std = 0.0, gain * tensor[0].numel() ** -0.5
        tensor.data.normal_(mean, std, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
