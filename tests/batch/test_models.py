"""Every kind of checkpoint can be told from the others without being loaded."""

import pytest

from impasto.batch.local import LocalMaker
from impasto.batch.rows import Row
from impasto.config.build import build_config
from impasto.delivery import Delivery
from tests.support import other_pipelines
from tests.support.checkpoints import NATIVE

pytestmark = pytest.mark.slow

STOCK = ("sdxl", "sdxl-modular")
WITH_AN_INPUT = Row(1, "a", "a cat", 1, None, {}, {"image": ["cat.png"]})  # so it is not held to the model's rules yet


def test_each_layout_of_weights_has_an_identity_that_lasts(checkpoint, run_folder, tmp_path):
    models = [dict(model=checkpoint(family)) for family in (*NATIVE, "wan22", "sd3-medium", "minimax-h3", "ltx2")]
    models += [dict(model=other_pipelines.build(name, run_folder / "other-checkpoints")) for name in STOCK]
    models.append(dict(model="demo"))
    models.append(dict(model="demo", diffusion_load_format="dummy"))

    def identities():
        makers = (LocalMaker(build_config(**settings), Delivery(), tmp_path) for settings in models)
        return [str(maker.check(WITH_AN_INPUT)) for maker in makers]

    first = identities()
    assert len(set(first)) == len(models)
    assert identities() == first
