"""The model's weights under their released names, and the small networks between latents and tokens."""

from typing import Any

import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from impasto.models.layers import modulate


def of_layer(value: int | list[int], layer: int) -> int:
    """A layer's value of a config key, which has one for all layers or a list."""
    return value if isinstance(value, int) else value[layer]


class TimeEmbedding(nn.Module):
    """A time's sinusoids through an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, times: Tensor) -> Tensor:
        features = get_timestep_embedding(times, 256, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self.mlp(features.to(next(self.parameters()).dtype))


def _convolution(channels: int, width: int) -> nn.Conv2d:
    return nn.Conv2d(channels, width, 3, padding=1)


def _normed_convolution(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU(), _convolution(channels, width))


class TimedResidual(nn.Module):
    """A residual block of convolutions that the time modulates."""

    def __init__(self, channels: int, width: int, time_width: int) -> None:
        super().__init__()
        self.in_layers = _normed_convolution(channels, width)
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time_width, 2 * width))
        self.out_layers = nn.ModuleDict({"0": nn.GroupNorm(32, width), "3": _convolution(width, width)})
        self.skip_connection = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)

    def forward(self, picture: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.emb_layers(time).view(2, -1, 1, 1)
        normed = modulate(self.out_layers["0"](self.in_layers(picture)), shift, scale)
        return self.skip_connection(picture) + self.out_layers["3"](F.silu(normed))


class PictureNetwork(nn.Module):
    """Layers in sequence, of which the residual ones also take the time."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.model = nn.ModuleList(layers)

    def forward(self, picture: Tensor, time: Tensor) -> Tensor:
        for layer in self.model:
            picture = layer(picture, time) if isinstance(layer, TimedResidual) else layer(picture)
        return picture


def _holding(**children: nn.Module) -> nn.Module:
    return nn.ModuleDict(children)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _layer(config: dict[str, Any], index: int) -> nn.Module:
    width = config["hidden_size"]
    head_size = config["attention_head_dim"]
    eps = config["rms_norm_eps"]
    heads = config["num_attention_heads"]
    key_heads = config["num_key_value_heads"]
    count = of_layer(config["num_experts"], index)
    hidden = of_layer(config["moe_intermediate_size"], index)
    shared = of_layer(config["num_shared_expert"], index)

    def mlp(hidden: int) -> nn.Module:
        return _holding(gate_and_up_proj=_linear(width, 2 * hidden), down_proj=_linear(hidden, width))

    attention = _holding(
        qkv_proj=_linear(width, (heads + 2 * key_heads) * head_size),
        o_proj=_linear(heads * head_size, width),
        query_layernorm=nn.RMSNorm(head_size, eps),
        key_layernorm=nn.RMSNorm(head_size, eps),
    )
    experts = nn.ModuleList(mlp(hidden) for _ in range(count))
    return _holding(
        input_layernorm=nn.RMSNorm(width, eps),
        self_attn=attention,
        post_attention_layernorm=nn.RMSNorm(width, eps),
        mlp=_holding(gate=_holding(wg=_linear(width, count)), shared_mlp=mlp(shared * hidden), experts=experts),
    )


class StoredNetwork(nn.Module):
    """The model's weights, but for the VAE and the vision tower."""

    _keep_in_fp32_modules = ("wg",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        hidden = config["patch_embed_hidden_dim"]
        channels = config["vae"]["latent_channels"]
        self.model = _holding(
            wte=nn.Embedding(config["vocab_size"], width),
            layers=nn.ModuleList(_layer(config, index) for index in range(config["num_hidden_layers"])),
            ln_f=nn.RMSNorm(width, config["rms_norm_eps"]),
        )
        self.lm_head = _linear(width, config["vocab_size"])
        self.timestep_emb = TimeEmbedding(width)
        self.time_embed = TimeEmbedding(width)
        self.time_embed_2 = TimeEmbedding(width)
        self.patch_embed = PictureNetwork(_convolution(channels, hidden), TimedResidual(hidden, width, width))
        self.final_layer = PictureNetwork(TimedResidual(width, hidden, width), _normed_convolution(hidden, channels))
        aligner = config["vit_aligner"]
        layers: list[nn.Module] = [nn.Linear(aligner["input_dim"], width)]
        for _ in range(aligner["depth"] - 1):
            layers += [nn.GELU(), nn.Linear(width, width)]
        self.vision_aligner = _holding(layers=nn.Sequential(*layers))
