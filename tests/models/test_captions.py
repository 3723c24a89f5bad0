"""DreamID-Omni reads a caption as upstream's script hands it over."""

import numpy as np
import pytest

from impasto.families.dreamid.captions import plain_caption
from tests.support.rank import Rank
from tests.support.requests import plain_request

TAGGED = (
    "[SCENE_START]\nA park.\n[SCENE_END]\n\n[SPEAKER_TIMESTAMPS_START]\n<sub1>: 0-2\n[SPEAKER_TIMESTAMPS_END]\n"
    "<sub1> says <S>Hi.<E>[AUDIO_DESCRIPTION_START]Birds.[AUDIO_DESCRIPTION_END]\n"
)
PLAIN = "A park.\n<sub1> says <S>Hi.<E>"


@pytest.mark.parametrize(
    ("caption", "plain"),
    [
        (TAGGED, PLAIN),
        ("a [red] cat [1]", "a [red] cat [1]"),
        ("a[AUDIO_DESCRIPTION_START] cat", "a cat"),
        ("[AUDIO_DESCRIPTION_START]x[AUDIO_DESCRIPTION_END]a " * 2, "a a"),
    ],
)
def test_tags_and_two_sections_are_removed(caption, plain):
    assert plain_caption(caption) == plain


def test_a_tagged_caption_gives_the_plain_ones_clip(checkpoint):
    rank = Rank(checkpoint("dreamid"))
    request = plain_request("dreamid", num_inference_steps=1, num_frames=1)
    tagged, plain, other = (rank.one(**request | {"prompt": prompt}) for prompt in (TAGGED, PLAIN, "A park."))
    assert np.array_equal(tagged, plain)
    assert not np.array_equal(plain, other)
