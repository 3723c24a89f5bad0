"""Inputs and comparisons for the tests of MiniMax-H3."""

import numpy as np

from impasto.media.videos import encode_video
from impasto.request import Sound
from tests.support.requests import sample_picture, sample_voice
from tests.support.stock import assert_same_picture

FAMILY = "minimax-h3"
RATE = 32_000  # at any other, stock needs torchaudio


def stereo(seed, seconds, rate=RATE):
    return Sound(np.concatenate([sample_voice(seed + side, seconds, rate).samples for side in (0, 100)]), rate)


def film(seed, frames, fps, has_sound):
    """An MP4 in which every frame differs."""
    pictures = np.stack([sample_picture(100 * seed + number, (80, 48)) for number in range(frames)])
    return encode_video(pictures, fps, stereo(seed, frames / fps) if has_sound else None)


def assert_same_clip_and_sound(output, made):
    assert_same_picture(output.data, (made.videos[0] * 255).round().astype(np.uint8))
    expected = made.audio[0].numpy()
    assert 0.01 < expected.std(axis=1).min() < 0.7, "silence or clipping proves nothing"
    assert (output.fps, output.sound.rate) == (24, RATE)
    np.testing.assert_allclose(output.sound.samples, expected, atol=1e-4, rtol=0)
