"""The decoder of the FLUX-type VAEs and of Qwen-Image's, rebuilt from the library's loaded one in our own layers."""

from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from impasto.accel.compiler import Compiler
from impasto.models.picture_layers import (
    Attention,
    Bypassed,
    Convolution,
    GroupNorm,
    Norm,
    Pointwise,
    Residual,
    Upsample,
    rms_norm,
)
from impasto.parallel.bands import Band


class PictureDecoder(nn.Module):
    """From the latents of one picture, or of one band of it, to its pixels."""

    def __init__(self, first: nn.Module, layers: Sequence[nn.Module], norm: Norm, last: Convolution) -> None:
        super().__init__()
        self.first = first
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.last = last

    def forward(self, latents: Tensor, band: Band) -> Tensor:
        """Both are (1, channels, height, width), or have one frame after the channels."""
        features = self.first(latents.flatten(0, -3).permute(1, 2, 0).contiguous())
        for layer in self.layers:
            features = layer(features, band)
        pixels = self.last(self.norm.with_silu(features, band), band).permute(2, 0, 1)
        return pixels[None, :, None] if latents.ndim == 5 else pixels[None]


class _Builder:
    """Takes the library's layers in the order in which they run, and keeps track of the bias that the features owe."""

    def __init__(self, stock: Any, make_norm: Callable[[Any, Tensor], Norm]) -> None:
        self._make_norm = make_norm
        first = stock.post_quant_conv
        self._first = nn.Identity() if first is None else Pointwise(first.weight, first.bias)
        self._layers: list[nn.Module] = [Convolution(stock.decoder.conv_in.weight)]
        self._owed = stock.decoder.conv_in.bias.float()

    def residual(self, block: Any) -> None:
        norms = [self._make_norm(block.norm1, self._owed), self._make_norm(block.norm2, block.conv1.bias)]
        shortcut: nn.Module = nn.Identity()
        if isinstance(projection := block.conv_shortcut, nn.Conv2d):
            shortcut = Pointwise(projection.weight)
            self._owed = (projection.weight.flatten(1) * self._owed).sum(1) + projection.bias
        self._owed = self._owed + block.conv2.bias
        convolutions = [Convolution(block.conv1.weight), Convolution(block.conv2.weight)]
        self._layers.append(Residual(norms, convolutions, shortcut))

    def attention(self, norm: Any, inputs: Sequence[nn.Module], output: nn.Module) -> None:
        self._layers.append(Attention(self._make_norm(norm, self._owed), inputs, output))

    def upsample(self, convolution: Any) -> None:
        self._layers.append(Upsample(convolution.weight, self._owed))
        self._owed = convolution.bias.float()

    def bypassed(self, blocks: Sequence[Any], convolution: Any, shortcut: Any) -> None:
        """Residual blocks and an upsampling, beside a shortcut that repeats channels. Its last frame is the picture."""
        start = len(self._layers)
        owed = self._owed.to(convolution.weight.dtype)
        for block in blocks:
            self.residual(block)
        self.upsample(convolution)
        repeated = torch.arange(shortcut.out_channels * shortcut.factor, device=owed.device) // shortcut.repeats
        source = repeated.view(shortcut.out_channels, -1, 2, 2)[:, -1].permute(1, 2, 0).contiguous()
        self._layers[start:] = [Bypassed(self._layers[start:], source, owed)]

    def finish(self, norm: Any, convolution: Any) -> PictureDecoder:
        last = Convolution(convolution.weight, convolution.bias)
        return PictureDecoder(self._first, self._layers, self._make_norm(norm, self._owed), last)


@torch.no_grad()
def kl_decoder(stock: Any, compiler: Compiler) -> PictureDecoder | None:
    """The decoder of a KL autoencoder, or None if it has other kinds of layer than the released ones."""
    if type(stock) not in (diffusers.AutoencoderKL, diffusers.AutoencoderKLFlux2):
        return None
    if stock.config.act_fn not in ("silu", "swish") or set(stock.config.up_block_types) != {"UpDecoderBlock2D"}:
        return None
    decoder = stock.decoder
    builder = _Builder(stock, lambda norm, owed: GroupNorm(norm, owed, compiler))
    before, after = decoder.mid_block.resnets
    (attention,) = decoder.mid_block.attentions
    builder.residual(before)
    if attention is not None:
        builder.attention(attention.group_norm, [attention.to_q, attention.to_k, attention.to_v], attention.to_out[0])
    builder.residual(after)
    for level in decoder.up_blocks:
        for block in level.resnets:
            builder.residual(block)
        for upsampler in level.upsamplers or ():
            builder.upsample(upsampler.conv)
    return builder.finish(decoder.conv_norm_out, decoder.conv_out)


@torch.no_grad()
def frame_decoder(stock: Any, compiler: Compiler) -> PictureDecoder:
    """The decoder of Qwen-Image's VAE, whose convolutions have been made 2D."""
    decoder = stock.decoder
    builder = _Builder(stock, lambda norm, owed: rms_norm(norm.gamma, owed, compiler))
    before, after = decoder.mid_block.resnets
    (attention,) = decoder.mid_block.attentions
    builder.residual(before)
    fused = attention.to_qkv
    inputs = [Pointwise(*part) for part in zip(fused.weight.chunk(3), fused.bias.chunk(3), strict=True)]
    builder.attention(attention.norm, inputs, Pointwise(attention.proj.weight, attention.proj.bias))
    builder.residual(after)
    for level in decoder.up_blocks:
        if shortcut := getattr(level, "avg_shortcut", None):
            builder.bypassed(level.resnets, level.upsampler.resample[1], shortcut)
            continue
        for block in level.resnets:
            builder.residual(block)
        for upsampler in getattr(level, "upsamplers", None) or ():
            builder.upsample(upsampler.resample[1])  # its convolution over time does not touch a first frame
    return builder.finish(decoder.norm_out, decoder.conv_out)
