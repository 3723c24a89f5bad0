"""`Omni` and `AsyncOmni`, used as vLLM-Omni's guides use them."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from impasto import (
    AsyncOmni,
    DiffusionParallelConfig,
    ImpastoError,
    Omni,
    OmniDiffusionSamplingParams,
    OmniRequestOutput,
    current_omni_platform,
    extract_images_from_outputs,
)
from impasto.errors import RequestError
from impasto.request import Request
from tests.support.server import wait_until
from tests.support.stock import assert_same_picture, decode_picture

SMALL = dict(num_inference_steps=3, width=64, height=48)
SLOW = OmniDiffusionSamplingParams(num_inference_steps=1000, width=512, height=512)


@pytest.fixture(scope="module")
def omni(checkpoint):
    layout = DiffusionParallelConfig(ulysses_degree=2)
    with Omni(
        model=checkpoint("qwen-image"),
        parallel_config=layout,
        dtype=torch.float32,
        enforce_eager=True,
        max_queued_requests=2,
        max_generated_image_size=512 * 512,
    ) as loaded:
        yield loaded


def test_both_forms_of_generate_give_stock(omni, stock):
    guided = dict(SMALL, true_cfg_scale=3.0, seed=9)
    expected = stock("qwen-image").pixels("a cat", negative_prompt="blurry", **guided)
    params, prompt = OmniDiffusionSamplingParams(**guided), {"prompt": "a cat", "negative_prompt": "blurry"}
    for (output,) in (
        omni.generate(prompt, params),
        omni.generate([prompt | {"multi_modal_data": {}}], sampling_params_list=[params.clone()]),
        omni.generate(prompt="a cat", negative_prompt="blurry", guidance_scale=None, **guided),
    ):
        assert_same_picture(output.images[0], expected)
        assert (output.seeds, output.num_images, output.final_output_type) == ([9], 1, "image")


def test_scripts_of_each_era_reach_the_pixels(omni, stock):
    generator = torch.Generator(device=current_omni_platform.device_type).manual_seed(3)
    outputs = omni.generate("a cat", OmniDiffusionSamplingParams(**SMALL, generator=generator))
    inner = outputs[0].request_output
    assert isinstance(inner, OmniRequestOutput)
    assert isinstance(inner[0], OmniRequestOutput)
    for images in (inner.images, inner[0].images, inner[0]["images"], extract_images_from_outputs(outputs)):
        (picture,) = images
        assert_same_picture(picture, stock("qwen-image").pixels("a cat", 3, **SMALL))


def test_a_generator_on_an_absent_accelerator_is_refused_before_queueing(omni):
    with pytest.raises(ImpastoError, match="this model runs on a CPU"):
        omni._engine.prepare(Request("a cat", SMALL, generator_device="cuda"))


def test_the_operators_largest_size_holds_before_queueing(omni):
    with pytest.raises(ImpastoError, match="1024x512 is over the limit of 262144 pixels"):
        omni.generate("a cat", width=1024, height=512)


def test_several_prompts_come_back_in_order(omni, stock):
    prompts = ["a cat", "a dog on a long leash", "a cat"]
    outputs = omni.generate(prompts, OmniDiffusionSamplingParams(**SMALL, seed=1, num_outputs_per_prompt=2))
    assert [output.request_id.partition("_")[0] for output in outputs] == ["0", "1", "2"]
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_same_picture(output.images[1], stock("qwen-image").pixels(prompt, 2, **SMALL))
    assert sorted(output.prompt for output in omni.generate(prompts, py_generator=True, **SMALL)) == sorted(prompts)


def test_generators_draw_as_in_stock(omni, stock):
    def used():
        generator = torch.Generator().manual_seed(4)
        torch.randn(5, generator=generator)
        return generator

    for make in (used, lambda: [used(), torch.Generator().manual_seed(8)]):
        (output,) = omni.generate("a cat", generator=make(), seed=99, num_outputs_per_prompt=2, **SMALL)
        expected = stock("qwen-image").pipe("a cat", generator=make(), num_images_per_prompt=2, **SMALL).images
        for ours, theirs in zip(output.images, expected, strict=True):
            assert_same_picture(ours, theirs)


def test_latents_in_and_out_and_arrays(omni, stock):
    latents = torch.randn(1, 12, 64, generator=torch.Generator().manual_seed(0))
    for output_type, tolerance in (("latent", 1e-4), ("np", 1 / 255), ("pt", 1 / 255)):
        (output,) = omni.generate("a cat", latents=latents, output_type=output_type, **SMALL)
        expected = stock("qwen-image").run("a cat", 0, output_type, latents=latents, **SMALL)
        ours = output.latents[0] if output_type == "latent" else output.images[0]
        assert type(ours) is type(expected[0])
        np.testing.assert_allclose(ours, expected[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a cat", dict(hieght=32), "did you mean 'height'"),
        ("a cat", dict(eta=0.5), "'eta' is not a supported setting"),
        ("a cat", dict(sampling_params_list=[SLOW, SLOW]), "one per stage"),
        ("a cat", dict(sampling_params_list=SLOW, width=32), "given twice"),
        ("a cat", dict(SMALL, latents=torch.zeros(1, 5, 64)), r"latents must have shape \(1, 12, 64\)"),
        ("a cat", dict(generator=5), "must be a torch.Generator"),
        ("a cat", dict(output_type="gif"), "output_type"),
        ({"prompt": "a cat", "multi_modal_data": {"image": 1}}, {}, "image must be a PIL image"),
        (["a cat", 5], dict(sampling_params_list=SLOW), "a prompt must be a string"),
        (None, {}, "give one prompt"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_leaves_the_engine_usable(prompt, options, message, omni):
    with pytest.raises(ImpastoError, match=message):
        omni.generate(prompt, **options)
    wait_until(lambda: not omni._engine.open_requests)
    omni.check_health()
    assert omni.generate("a cat", **SMALL)[0].images[0].size == (64, 48)


def test_a_call_may_outnumber_the_queue_and_follow_one_that_failed(omni, stock):
    with pytest.raises(ImpastoError, match="not finite"):
        omni.generate(["a cat"] * 3, latents=torch.full((1, 12, 64), 3e38), **SMALL)
    outputs = omni.generate(["a cat"] * 5, seed=1, **SMALL)
    assert len(outputs) == 5
    assert_same_picture(outputs[-1].images[0], stock("qwen-image").pixels("a cat", 1, **SMALL))


def test_async_requests_share_the_engine_and_can_be_aborted(checkpoint, stock):
    async def collect(*args):
        return [output async for output in omni.generate(*args)]

    async def scenario():
        aborted, cancelled = (asyncio.create_task(collect("slow", SLOW, name)) for name in ("mine", "other"))
        calls = [collect("a cat", OmniDiffusionSamplingParams(**SMALL, seed=seed), "same id") for seed in range(3)]
        quick = await asyncio.gather(*calls)
        await omni.abort("mine")
        assert await aborted == []
        assert not cancelled.done()
        cancelled.cancel()
        with pytest.raises(ValueError, match="one prompt"):
            await collect(["a", "b"])
        return quick

    with AsyncOmni(checkpoint("z-image"), dtype="float32", enforce_eager=True) as omni:
        for seed, (output,) in enumerate(asyncio.run(scenario())):
            assert output.request_id == "same id"
            assert_same_picture(output.images[0], stock("z-image").pixels("a cat", seed, **SMALL))
        wait_until(lambda: not omni._engine.open_requests)
        for name in ("image", "pil_image", "reference_image", "control_image", "mask_image"):
            assert thread_that_reads(omni, name) is not threading.current_thread(), name


def thread_that_reads(omni, name):
    threads = []

    class MissingFile:
        def __fspath__(self):
            threads.append(threading.current_thread())
            return "missing.png"

    async def ask():
        await anext(omni.generate("a cat", **{name: MissingFile()}))

    with pytest.raises(RequestError):
        asyncio.run(ask())
    return threads[0]


@pytest.mark.slow
def test_a_script_with_no_main_guard_and_no_close_exits_cleanly(tmp_path):
    (tmp_path / "diffusers.py").write_text("raise SystemExit('a file in the working folder shadowed a library')")
    (tmp_path / "scripts").mkdir()
    script = tmp_path / "scripts/draw.py"
    script.write_text("from impasto import Omni\nomni = Omni()\nomni.generate('a ring')[0].images[0].save('ring.png')")
    # The pipes close only when the workers, which inherit them, have ended too.
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert decode_picture((tmp_path / "ring.png").read_bytes()).shape == (128, 128, 3)
