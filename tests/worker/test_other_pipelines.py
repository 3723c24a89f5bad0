"""A diffusers pipeline that has no family: whole requests at a time, with replicas, cancellation and the API."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from PIL import Image

from impasto import Omni
from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.errors import ConfigError, RequestError
from impasto.messages import Synchronize
from impasto.request import Request
from tests.support.other_pipelines import StockRank
from tests.support.requests import plain_request, sample_picture
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_picture, decode_picture


@pytest.fixture(scope="module")
def sdxl(checkpoint):
    with Server(checkpoint("sdxl"), "--dtype=float32", "--num-replicas=2", "--enforce-eager") as running:
        yield running


def test_it_says_what_it_lacks_and_gives_stocks_pictures(sdxl, stock):
    assert "one request at a time: without batching and parallelism" in sdxl.log
    requests = [plain_request("sdxl", seed=seed, guidance_rescale=seed / 10) for seed in range(4)]
    requests.append(dict(prompt="a cat", seed=9, num_inference_steps=2, original_size=(512, 512), prompt_2="a dog"))
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda request: sdxl.generate(**request), requests))
    for request, response in zip(requests, responses, strict=True):
        assert_same_picture(decode_picture(response.json()["data"][0]["b64_json"]), stock("sdxl").pixels(**request))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(guidance_rescal=1), "did you mean 'guidance_rescale'"),
        (dict(guidance_rescale="much"), "guidance_rescale: Input should be a valid number"),
        (dict(extra_params={"callback_on_step_end": "print"}), "'callback_on_step_end' is not a setting"),
        (dict(extra_params={"num_images_per_prompt": 500}), "is not a setting"),
        (dict(size="60x64"), "divisible by 8"),
        (dict(clip_skip=99), "refused the settings"),
        (dict(original_size=[64]), "must be two whole numbers"),
    ],
)
def test_its_arguments_are_validated(fields, message, sdxl):
    response = sdxl.generate(prompt="a cat", num_inference_steps=2, **fields)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True), response.text


def test_it_has_no_stages_for_a_pool(checkpoint):
    with pytest.raises(ConfigError, match="runs as its stock pipeline, so decoder_devices cannot apply"):
        Omni(checkpoint("sdxl"), decoder_devices="1")


def test_parallel_flags_are_refused(checkpoint):
    with pytest.raises(ConfigError, match="ulysses_degree=2 cannot apply. Use num_replicas=2"):  # noqa: RUF043
        Omni(checkpoint("sdxl"), ulysses_degree=2)


def test_a_mask_is_honoured_and_a_cancelled_request_stops(checkpoint, stock):
    picture, mask = sample_picture(), Image.linear_gradient("L").resize((128, 96))
    settings = dict(height=96, width=128, num_inference_steps=4, strength=0.6)  # so it takes fewer steps than asked
    engine, steps = Engine(build_config(model=checkpoint("sdxl-inpaint"), dtype="float32", enforce_eager=True)), []
    try:
        slow = Request("a", dict(num_inference_steps=1000, height=256, width=256), pictures=[picture], mask=mask)
        ticket = engine.submit(slow, lambda done, _: (steps.append(done), done > 1 and ticket.cancel()))
        following = engine.submit(Request("a cat", settings, seed=1, pictures=[picture], mask=mask))
        ours = following.result().outputs[0].data
        wait_until(ticket.cancelled)
        (unsized,) = engine.prepare(Request("a", pictures=[picture], mask=mask)).jobs
        assert unsized.settings.size == "128x96"
        for pictures, message in (([], "takes 1 input image"), ([picture] * 2, "takes 1"), ([picture], "needs a mask")):
            with pytest.raises(RequestError, match=message):
                engine.prepare(Request("a", pictures=pictures))
    finally:
        engine.close()
    assert max(steps) < 10
    assert_same_picture(ours, stock("sdxl-inpaint").pixels("a cat", 1, pictures=[picture], mask_image=mask, **settings))


def test_video(checkpoint, stock):
    request = plain_request("cogvideo")
    with Omni(checkpoint("cogvideo"), dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate(**request, fps=8)
    assert output.multimodal_output == {"fps": 8}
    assert_same_picture((output.images[0][0] * 255).round(), stock("cogvideo").pixels(**request))


@pytest.mark.slow
def test_a_probe_waits_for_the_device(checkpoint):
    runner = StockRank(checkpoint("sdxl")).runner
    with patch("impasto.worker.pipeline_runner.synchronize") as synchronize:
        runner.execute(Synchronize())
    synchronize.assert_called_once_with(runner.device)
