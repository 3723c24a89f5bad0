"""`impasto check`, which holds a checkpoint against the stock pipeline."""

import diffusers
import pytest

from impasto.bench.check import Findings, check
from impasto.config.build import build_config
from impasto.errors import ConfigError
from impasto.messages import StockRun
from impasto.request import Request
from impasto.worker import stock as stock_process
from tests.support.checkpoints import MATRIX
from tests.support.quantized import quantized_copies
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.selection import slow_except
from tests.support.server import impasto
from tests.support.stock import assert_same_picture


@pytest.mark.slow
def test_it_prints_the_difference_and_the_speed_up_of_a_layout():
    done = impasto("check", "demo", "--usp=2", "--steps=4", "--dtype=float32")
    assert (done.returncode, done.stderr.strip()) == (0, "")
    for words in ("128x128, 4 steps, seed 0, float32 on cpu", "Stock diffusers", "mean 0.00 levels", "pictures agree"):
        assert words in done.stdout


def order_for(rank, prompt, seed, pictures=(), mask=None, **settings):
    job, request = (
        rank.job("", prompt, seed, pictures=pictures, mask=mask, **settings),
        Request(prompt, settings, pictures=pictures, mask=mask),
    )
    return StockRun(rank.model.checkpoint, "cpu", "float32", False, job.settings, request, (seed,))


OTHER_FORMS = ("ltx25", "krea2-modular", "qwen21-modular", "flux3-upsampling")


# The editors' stock pipelines work at a megapixel, which takes minutes here.
@pytest.mark.parametrize(
    "family",
    slow_except(
        [*(name for name in MATRIX if "edit" not in name and name != "qwen-layered"), *OTHER_FORMS],
        "flux3",
        "flux2-klein",
        "longcat",
        "wan21-i2v",
    ),
)
def test_the_stock_pipeline_gets_the_request_that_we_run(family, checkpoint, monkeypatch):
    monkeypatch.setattr(diffusers.MiniMaxH3ModularPipeline, "min_duration", 0.0)  # the tests' clips are short
    rank, request = Rank(checkpoint(family)), plain_request(family, num_inference_steps=2)
    if family == "hvideo-i2v":  # whose stock pipeline takes its size only from the picture
        del request["height"], request["width"]
    assert_same_picture(stock_process.run(order_for(rank, **request))[0], rank.one(**request))


def test_a_setting_that_stock_lacks_is_refused_by_name(checkpoint):
    with pytest.raises(ConfigError, match="no argument for flow_shift"):
        stock_process.run(order_for(Rank(checkpoint("wan21")), **plain_request("wan21", flow_shift=2)))


def test_what_takes_several_stock_pipelines_is_refused_by_name(checkpoint):
    request = plain_request("ltx25", two_stage=True, height=128, width=128)
    with pytest.raises(ConfigError, match="has no two_stage"):
        stock_process.run(order_for(Rank(checkpoint("ltx25")), **request))


def test_a_folder_that_stock_would_misread_is_no_reference(checkpoint, tmp_path):
    folder, _ = quantized_copies(checkpoint("z-image"), tmp_path, "fp8-bfl", components=["transformer"])
    with pytest.raises(ConfigError, match="scales stock diffusers would drop"):
        check(build_config(model=folder), Request("a cat", {}), offload=False)


@pytest.mark.parametrize(("mean", "worst", "is_same"), [(0.4, 1, True), (2, 90, True), (9, 90, False)])
def test_the_verdict_allows_for_rounding_and_no_more(mean, worst, is_same):
    assert Findings("", 1, 1, mean, worst, 30, mean_between_seeds=40).is_same == is_same
