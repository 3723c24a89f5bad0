"""How Hunyuan's VAEs change the shape of features with no weights. All are (1, channels, frames, height, width)."""

from torch import Tensor


def to_pixels(features: Tensor, frames: int) -> Tensor:
    """Trades channels for twice the height and the width, and for `frames` times the length."""
    parts = features.unflatten(1, (frames, 2, 2, -1)).permute(0, 4, 5, 1, 6, 2, 7, 3)
    return parts.flatten(6, 7).flatten(4, 5).flatten(2, 3)


def to_channels(features: Tensor, frames: int) -> Tensor:
    """The reverse of `to_pixels`."""
    parts = features.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, frames))
    return parts.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


def repeated(features: Tensor, channels: int) -> Tensor:
    """A shortcut to more channels."""
    return features.repeat_interleave(channels // features.shape[1], dim=1)


def averaged(features: Tensor, channels: int) -> Tensor:
    """A shortcut to fewer channels."""
    return features.unflatten(1, (channels, -1)).mean(2)
