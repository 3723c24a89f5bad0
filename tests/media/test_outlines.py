"""An outline stands for a picture in any hook of a family, however that reads it."""

import numpy as np
import pytest
from PIL import Image

from impasto.media.deferred_pictures import Outline


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("read", [np.array, np.asarray])
def test_numpy_finds_it_black(mode, read):
    outline = Outline(mode, (1280, 720), [])
    assert np.array_equal(read(outline), read(Image.new(mode, outline.size)))
