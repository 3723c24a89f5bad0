"""DreamID-Omni's transformer: a Wan for the video and one for the sound, each of which also attends to the other.

The video's tokens are shared among the ranks. The sound's are few, so every rank holds them all.
"""

from dataclasses import dataclass
from math import ceil
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from impasto.models import wan_blocks as wan
from impasto.models.family import Branch, Condition
from impasto.models.layers import PatchLinear, SpanningInputs
from impasto.models.loader import Loader
from impasto.models.rope import rotate
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Keys
from impasto.parallel.group import Group, SequenceGroup
from impasto.weights.placeholders import narrow


@dataclass(frozen=True, kw_only=True)
class DreamIdCondition(Condition):
    """A condition with the sound's text and positions, and the reference faces and voices."""

    sound_text: Tensor
    sound_rope: Tensor
    faces: Tensor  # patches, which follow the video's
    voices: Tensor  # latents, which follow the sound's

    @property
    def token_count(self) -> int:
        return len(self.image_rope) + len(self.sound_rope)  # the text is only attended to


class ConvolutionMlp(nn.Module):
    """SwiGLU over seven neighbouring tokens. It is large, so tensor parallelism splits it too."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 256 * ceil((8 * width // 3) / 256)
        self.w1 = nn.Conv1d(width, hidden, 7, padding=3, bias=False)
        self.w3 = nn.Conv1d(width, hidden, 7, padding=3, bias=False)
        self.w2 = nn.Conv1d(hidden, width, 7, padding=3, bias=False)
        self.group = Group()

    def share_among(self, group: Group) -> None:
        self.group = group
        own = group.share(len(self.w1.weight))
        for layer, dim in ((self.w1, 0), (self.w3, 0), (self.w2, 1)):
            layer.weight = narrow(layer.weight, dim, own)

    def forward(self, features: Tensor) -> Tensor:
        return self.group.sum(self.w2(F.silu(self.w1(features)) * self.w3(features)))


class TimeFeatures(nn.Module):
    """The time's sinusoids, in float64 as in the original Wan. Diffusers' float32 is off by 1e-4 at first."""

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * 10_000 ** -(torch.arange(128, device=times.device).double() / 128)
        return torch.cat([angles.cos(), angles.sin()], dim=1).float()


class StoredNetwork(nn.Module):
    """The transformer's weights as they are stored: two Wans, with layers through which each reads the other."""

    _keep_in_fp32_modules = (*diffusers.WanTransformer3DModel._keep_in_fp32_modules, "pre_attn_norm_fusion")

    def __init__(self, config: dict[str, Any], video_channels: int, sound_channels: int) -> None:
        super().__init__()
        kind = diffusers.WanTransformer3DModel
        width = config["num_attention_heads"] * config["attention_head_dim"]
        self.video = kind(**config, in_channels=video_channels, out_channels=video_channels)
        self.sound = kind(**config, in_channels=sound_channels, out_channels=sound_channels, patch_size=(1, 1, 1))
        first = nn.Conv1d(sound_channels, width, 7, padding=3)
        self.sound.patch_embedding = nn.Sequential(first, nn.SiLU(), ConvolutionMlp(width))
        self.video.condition_embedder.timesteps_proj = self.sound.condition_embedder.timesteps_proj = TimeFeatures()
        for block in (*self.video.blocks, *self.sound.blocks):
            cross = block.attn2
            cross.k_fusion = nn.Linear(width, width)
            cross.v_fusion = nn.Linear(width, width)
            cross.pre_attn_norm_fusion = nn.LayerNorm(width, 1e-6)
            cross.norm_k_fusion = nn.RMSNorm(width, 1e-6)


class TrackBlock(wan.Block):
    """The video's or the sound's half of a block: Wan's block, with keys and values for the other track."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__(stock, loader)
        cross = stock.attn2
        other = dict(to_k=cross.k_fusion, to_v=cross.v_fusion, norm_k=cross.norm_k_fusion)
        self.other_norm = cross.pre_attn_norm_fusion
        self.other = SpanningInputs(
            loader.split, SimpleNamespace(**other, inner_dim=cross.inner_dim, heads=cross.heads), "kv"
        )

    def exchange_inputs(self, query: Tensor, own: Tokens, other: Tokens) -> tuple[Tensor, Tensor]:
        """Its queries again, now with positions; and its keys and values of the other side's tokens."""
        run = self.attention.regions.run
        return run(rotate, query, own.rope), run(TrackBlock.other_keys, self, other.values, other.rope)

    def other_keys(self, other: Tensor, rope: Tensor | None) -> Tensor:
        return self.other(self.other_norm(other.float()).type_as(other), rope)


class Block(nn.Module):
    """One block for both tracks."""

    def __init__(self, stock_video: Any, stock_sound: Any, loader: Loader) -> None:
        super().__init__()
        self.video = TrackBlock(stock_video, loader)
        self.sound = TrackBlock(stock_sound, loader)
        self.attention = loader.attention

    def forward(self, tracks: list[Tokens], texts: list[wan.Context], modulations: list[Tensor]) -> list[Tokens]:
        """Both tracks after the block. Each list has the video's and then the sound's."""
        video_table = self.video.offsets + modulations[0]
        sound_table = self.sound.offsets + modulations[1]
        video, video_query = self.video.attend(tracks[0], video_table)
        sound, sound_query = self.sound.attend(tracks[1], sound_table)
        layout = video.layout
        lengths = sound.layout.local_counts
        query, keys = self.video.exchange_inputs(video_query, video, sound)
        from_sound = self.attention.cross(query, layout, Keys(keys, lengths))
        video_attended = from_sound + self.video.cross_attend(video_query, video, texts[:1])
        query, keys = self.sound.exchange_inputs(sound_query, sound, video)
        from_video = self.attention.spread(query, lengths, keys, layout)
        sound_attended = from_video + self.sound.cross_attend(sound_query, sound, texts[1:])
        return [
            self.video.finish(video, video_attended, video_table),
            self.sound.finish(sound, sound_attended, sound_table),
        ]


class Transformer(nn.Module):
    """Both tracks' transformer. A branch's tokens are as `side_by_side` joins them."""

    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.embed_video = PatchLinear(stock.video.patch_embedding)
        self.embed_sound = stock.sound.patch_embedding
        self.embed_sound[2].share_among(loader.split.group)
        self.video = wan.OuterLayers(stock.video, loader.split)
        self.sound = wan.OuterLayers(stock.sound, loader.split)
        self.blocks = nn.ModuleList(
            Block(video, sound, loader) for video, sound in zip(stock.video.blocks, stock.sound.blocks, strict=True)
        )

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        conditions = [branch.condition for branch in branches if isinstance(branch.condition, DreamIdCondition)]
        videos = []
        sounds = []
        for branch, each in zip(branches, conditions, strict=True):
            count = len(each.image_rope) - len(each.faces)
            videos.append(torch.cat([branch.tokens[:count], each.faces]))
            latents = torch.cat([branch.tokens[count:, : each.voices.shape[1]], each.voices])
            sounds.append(self.embed_sound(latents.T).T.contiguous())
        video = Tokens.of(videos, [each.image_rope for each in conditions], group)
        sound = Tokens.of(sounds, [each.sound_rope for each in conditions], SequenceGroup())
        tracks = [video.holding(self.embed_video(video.values)), sound]
        video_text = wan.context_of([each.text for each in conditions])
        sound_text = wan.context_of([each.sound_text for each in conditions])
        video_time, video_modulation = self.video.timing(branches)
        sound_time, sound_modulation = self.sound.timing(branches)
        for block in self.blocks:
            tracks = block(tracks, [video_text, sound_text], [video_modulation, sound_modulation])
        videos = self.video.finish(tracks[0], video_time)
        sounds = self.sound.finish(tracks[1], sound_time)
        return [
            side_by_side(patches[: -len(each.faces)], latents[: -len(each.voices)])
            for patches, latents, each in zip(videos, sounds, conditions, strict=True)
        ]


def side_by_side(patches: Tensor, sound: Tensor) -> Tensor:
    """The video's patches and then the sound's latents, filled to one width."""
    return torch.cat([patches, F.pad(sound, (0, patches.shape[1] - sound.shape[1]))])
