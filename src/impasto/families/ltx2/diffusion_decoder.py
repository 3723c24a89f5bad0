"""LTX-2.5's diffusion decoder: diffusers' network, with a neighbourhood attention that needs no further kernel.

diffusers has two: one weighs every pair of a clip's tokens, and the other downloads code.
"""

from itertools import product
from typing import Any, NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from impasto.families.ltx2.extras import DIFFUSION_DECODER
from impasto.models.loader import Loader
from impasto.models.vae import Vae

_BOX = (4, 8, 8)  # queries that share one window of keys: frames, rows and columns


class _Boxes(NamedTuple):
    """One axis, cut into boxes of queries. The last box is filled up by repeating its last query."""

    queries: Tensor  # (boxes, box): positions
    keys: Tensor  # (boxes, window): the positions that any of a box's queries sees
    sees: Tensor  # (boxes, box, window)


def _boxes(length: int, box: int, kernel: int, device: torch.device) -> _Boxes:
    """A query sees `kernel` positions around it, which near an edge are moved inwards."""
    window = min(length, box + kernel - 1)
    firsts = torch.arange(0, length, box, device=device)[:, None]
    queries = (firsts + torch.arange(box, device=device)).clamp(max=length - 1)
    keys = (firsts - kernel // 2).clamp(0, length - window) + torch.arange(window, device=device)
    offsets = keys[:, None] - (queries - kernel // 2).clamp(0, length - kernel)[..., None]
    return _Boxes(queries, keys, (offsets >= 0) & (offsets < kernel))


def _strip(values: Tensor, frames: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The boxes that lie side by side at these frames and rows: (boxes, heads, tokens, head size)."""
    return values[frames[:, None, None], rows[:, None], columns[:, None, None]].flatten(1, 3).transpose(1, 2)


def neighbourhood_attention(query: Tensor, key: Tensor, value: Tensor, kernel: tuple[int, ...]) -> Tensor:
    """Each token's attention to its neighbours. All are (frames, rows, columns, heads, head size), and scaled."""
    frames, rows, columns = (_boxes(*axis, query.device) for axis in zip(query.shape, _BOX, kernel, strict=False))
    result = torch.empty_like(query)
    for time, line in product(range(len(frames.queries)), range(len(rows.queries))):
        in_strip = frames.sees[time][:, None, None, :, None, None] & rows.sees[line][:, None, None, :, None]
        sees = (in_strip & columns.sees[:, None, None, :, None, None, :]).flatten(4).flatten(1, 3)
        queries = _strip(query, frames.queries[time], rows.queries[line], columns.queries)
        keys, values = (_strip(each, frames.keys[time], rows.keys[line], columns.keys) for each in (key, value))
        attended = F.scaled_dot_product_attention(queries, keys, values, sees[:, None], scale=1.0)
        strip = attended.unflatten(2, _BOX).permute(2, 3, 0, 4, 1, 5).flatten(2, 3)
        place = result[time * _BOX[0] :][: _BOX[0], line * _BOX[1] :][:, : _BOX[1]]
        place.copy_(strip[: place.shape[0], : place.shape[1], : place.shape[2]])
    return result


class _Processor:
    """What diffusers' attention layers call, with a batch of one."""

    def __call__(self, attn: Any, tokens: Tensor, block_mask: None = None) -> Tensor:
        query, key, value = (each[0] for each in attn.project_qkv(tokens))
        return attn.to_out[0](neighbourhood_attention(query, key, value, attn.kernel_size).flatten(3))[None]


def load_diffusion_decoder(loader: Loader, vae: Vae) -> Any:
    """The decoder for this VAE's latents. It takes a large clip in tiles, as diffusers' docs have it."""
    kind = diffusers.LTX2VideoDiffusionDecoderModel
    ratios = dict(spatial_compression_ratio=vae.zoom, temporal_compression_ratio=vae.frames_per_latent)
    loader.require(DIFFUSION_DECODER, kind, latent_channels=vae.channels, out_channels=vae.pixel_channels, **ratios)
    decoder = loader.load_whole(loader.diffusers_model(DIFFUSION_DECODER, kind))
    decoder.set_attn_processor(_Processor())
    decoder.enable_tiling()
    return decoder
