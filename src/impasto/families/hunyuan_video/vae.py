"""HunyuanVideo 1.5's VAE, run one latent frame at a time.

The stock network takes the whole clip, with an attention mask over all its latents: at 720p and 121 frames, one tensor
of features has 29 GB and the mask 25 GB. But it is causal, so a frame needs only what each layer last saw.
"""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.accel.channel_norm import use_channel_norms
from impasto.models.clip_resampling import averaged, repeated, to_channels, to_pixels
from impasto.models.loader import Loader
from impasto.models.vae import Autoencoder


class _Pass:
    """One clip's way through the stock layers, in parts of one latent frame: the first frame, then four at a time."""

    def __init__(self) -> None:
        self._past: dict[nn.Module, Tensor] = {}  # a convolution's last two frames; all of attention's keys and values

    def decode(self, decoder: Any, latents: Tensor, is_first: bool) -> Tensor:
        features = self._convolve(decoder.conv_in, latents)
        features = self._middle(decoder.mid_block, features + repeated(latents, features.shape[1]))
        for block in decoder.up_blocks:
            for resnet in block.resnets:
                features = self._resnet(resnet, features)
            for upsampler in block.upsamplers or ():
                features = self._upsample(upsampler, features, is_first)
        return self._convolve(decoder.conv_out, F.silu(decoder.norm_out(features)))

    def encode(self, encoder: Any, pixels: Tensor, is_first: bool) -> Tensor:
        features = self._convolve(encoder.conv_in, pixels)
        for block in encoder.down_blocks:
            for resnet in block.resnets:
                features = self._resnet(resnet, features)
            for downsampler in block.downsamplers or ():
                features = self._downsample(downsampler, features, is_first)
        features = self._middle(encoder.mid_block, features)
        moments = self._convolve(encoder.conv_out, F.silu(encoder.norm_out(features)))
        return moments + averaged(features, moments.shape[1])

    def _convolve(self, layer: Any, features: Tensor) -> Tensor:
        """Before the clip, and around each frame, the edge is repeated."""
        past = self._past.pop(layer) if layer in self._past else features.expand(-1, -1, 2, -1, -1)
        features = torch.cat([past, features], dim=2)
        self._past[layer] = features[:, :, -2:].clone()
        return layer.conv(F.pad(features, (1, 1, 1, 1, 0, 0), mode="replicate"))

    def _resnet(self, block: Any, features: Tensor) -> Tensor:
        hidden = self._convolve(block.conv1, F.silu(block.norm1(features)))
        hidden = self._convolve(block.conv2, F.silu(block.norm2(hidden)))
        return hidden + (features if block.conv_shortcut is None else block.conv_shortcut(features))

    def _middle(self, block: Any, features: Tensor) -> Tensor:
        before, after = block.resnets
        return self._resnet(after, self._attend(block.attentions[0], self._resnet(before, features)))

    def _attend(self, layer: Any, features: Tensor) -> Tensor:
        """One frame attends to itself and to all before it, so it needs no mask."""
        normed = layer.norm(features)
        parts = torch.stack([project(normed) for project in (layer.to_q, layer.to_k, layer.to_v)])
        parts = parts.flatten(3).mT[:, :, None].contiguous()  # each (1, one head, latents, channels)
        seen = torch.cat([self._past[layer], parts[1:]], dim=-2) if layer in self._past else parts[1:]
        self._past[layer] = seen
        attended = F.scaled_dot_product_attention(parts[0], seen[0], seen[1])
        return features + layer.proj_out(attended.mT.reshape(features.shape))

    def _upsample(self, layer: Any, features: Tensor, is_first: bool) -> Tensor:
        hidden = self._convolve(layer.conv, features)
        if not layer.add_temporal_upsample:
            return to_pixels(hidden + repeated(features, hidden.shape[1]), 1)
        if is_first:  # which stays one frame, and leaves half of its channels unused
            hidden = to_pixels(hidden, 1).chunk(2, dim=1)[0]
            return hidden + repeated(to_pixels(features, 1), hidden.shape[1])
        hidden = to_pixels(hidden, 2)
        return hidden + repeated(to_pixels(features, 2), hidden.shape[1])

    def _downsample(self, layer: Any, features: Tensor, is_first: bool) -> Tensor:
        frames = 2 if layer.add_temporal_downsample and not is_first else 1
        hidden = to_channels(self._convolve(layer.conv, features), frames)
        if layer.add_temporal_downsample and is_first:
            hidden = torch.cat([hidden, hidden], dim=1)
        return hidden + averaged(to_channels(features, frames), hidden.shape[1])


class HunyuanVideoVae(Autoencoder):
    """The VAE, whose memory grows with a clip's length only by its output and its one attention's keys."""

    is_exact_in_bands = True

    def __init__(self, loader: Loader) -> None:
        loader.require("vae", in_channels=3, out_channels=3, temporal_compression_ratio=self.frames_per_latent)
        super().__init__(loader, diffusers.AutoencoderKLHunyuanVideo15)
        use_channel_norms(self.stock)
        self.zoom = self.stock.spatial_compression_ratio
        self.channels = self.stock.config.latent_channels
        self.tile_side = self.stock.tile_latent_min_height

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents / self.stock.config.scaling_factor

    def _normalise(self, latents: Tensor) -> Tensor:
        return latents * self.stock.config.scaling_factor

    def _decode(self, latents: Tensor) -> Tensor:
        run = _Pass()
        parts = [run.decode(self.stock.decoder, part, index == 0) for index, part in enumerate(latents.split(1, dim=2))]
        return torch.cat(parts, dim=2)

    def _encode(self, pixels: Tensor) -> Tensor:
        run = _Pass()
        clips = pixels.tensor_split(list(range(1, pixels.shape[2], self.frames_per_latent)), dim=2)
        return torch.cat([run.encode(self.stock.encoder, clip, index == 0) for index, clip in enumerate(clips)], dim=2)
