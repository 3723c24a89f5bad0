"""`add_lora` and its kin, and lists of adapters, with real workers and no `lora_dir`."""

import asyncio
import os
import shutil
import signal

import pytest

from impasto import AsyncOmni, LoRARequest, Omni, OmniDiffusionSamplingParams
from impasto.errors import RequestError, UnavailableError
from tests.support.loras import kohya_lora, random_lora, save_lora, stock_with
from tests.support.server import wait_until
from tests.support.stock import assert_same_picture

SETTINGS = dict(seed=1, num_inference_steps=2, height=64, width=96)
REQUEST = dict(SETTINGS, prompt="a cat")
ENGINE = dict(dtype="float32", enforce_eager=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory, stock):
    """The second changes a text encoder too."""
    root, pipe = tmp_path_factory.mktemp("loras"), stock("flux1").pipe
    second = random_lora(pipe, ["transformer", "text_encoder"], seed=1)
    return save_lora(random_lora(pipe), root / "a.safetensors"), save_lora(second, root / "b.safetensors")


@pytest.fixture(scope="module")
def with_first(checkpoint, files):
    return stock_with(checkpoint("flux1"), REQUEST, (files[0], 1.0, {}))


@pytest.fixture(scope="module")
def running(checkpoint):
    with Omni(checkpoint("flux1"), **ENGINE, max_cpu_loras=1, enable_sleep_mode=True) as omni:
        yield omni


@pytest.fixture
def omni(running):
    yield running
    for number in running.list_loras():
        running.remove_lora(number)


def draw(omni, lora_request, **settings):
    return omni.generate("a cat", **SETTINGS, lora_request=lora_request, **settings, use_tqdm=False)[0].images[0]


def loaded(omni):
    return {files[0].path.stem for files in omni._engine._dispatcher.loras.loaded}


def test_a_list_of_any_paths_gives_stocks_picture(omni, checkpoint, files):
    requests = [LoRARequest("a", 7, files[0]), LoRARequest("b", 3, str(files[1]))]
    for given, scales in [([0.5, -1.0], [0.5, -1.0]), (0.5, [0.5, 0.5])]:
        params = OmniDiffusionSamplingParams(**SETTINGS, lora_request=requests, lora_scale=given)
        expected = stock_with(checkpoint("flux1"), REQUEST, *zip(files, scales, [{}, {}], strict=True))
        assert_same_picture(omni.generate("a cat", params)[0].images[0], expected)
    assert omni.list_loras() == [3, 7]
    with pytest.raises(RequestError, match="lora_scale has 1 values for 2 adapters"):
        draw(omni, requests, lora_scale=[1.0])


def test_an_added_adapter_is_loaded_named_and_freed(omni, files, with_first, tmp_path):
    path = shutil.copy(files[0], tmp_path / "copy.safetensors")
    request = LoRARequest("ink", 5, path)
    assert omni.add_lora(request) is True
    assert omni.add_lora(request) is False
    assert omni.list_loras() == [5]
    path.write_bytes(bytes(path.stat().st_size))  # in place, so the workers must have the weights themselves
    for each in (request, LoRARequest("ink")):
        assert_same_picture(draw(omni, each), with_first)
    assert omni.remove_lora(5) is True
    assert (omni.remove_lora(5), omni.pin_lora(5), omni.list_loras()) == (False, False, [])
    wait_until(lambda: "copy" not in loaded(omni))
    with pytest.raises(RequestError, match="there is no LoRA 'ink'"):
        draw(omni, LoRARequest("ink"))


def test_a_bad_adapter_is_reported_and_not_added(omni, files, tmp_path):
    wrong = save_lora(kohya_lora({"transformer.blocks.0.q": (8, 8)}), tmp_path / "wrong.safetensors")
    faults = {
        "matches no layer": LoRARequest("wrong", 1, wrong),
        "there is no LoRA": LoRARequest("absent", 1, tmp_path / "absent"),
        "needs a lora_int_id": LoRARequest("a", 0, files[0]),
        "must be a LoRARequest": "a",
    }
    for message, request in faults.items():
        with pytest.raises(RequestError, match=message):
            omni.add_lora(request)
    with pytest.raises(RequestError, match="matches no layer"):
        draw(omni, faults["matches no layer"])
    assert omni.list_loras() == []


def test_a_pinned_adapter_outlasts_others_a_sleep_and_a_restart(omni, files, with_first, tmp_path):
    path = shutil.copy(files[0], tmp_path / "pinned.safetensors")
    request = LoRARequest("pinned", 1, path)
    draw(omni, request)
    assert omni.pin_lora(1) is True
    omni.sleep()
    assert not loaded(omni)
    with pytest.raises(UnavailableError, match="asleep"):
        omni.add_lora(LoRARequest("a", 2, files[0]))
    omni.wake_up()
    wait_until(lambda: loaded(omni) == {"pinned"})
    os.kill(omni._engine.status()["replicas"][0]["pids"][0], signal.SIGKILL)
    wait_until(lambda: omni._engine.status()["replicas"][0]["restarts"] and loaded(omni) == {"pinned"})
    path.unlink()
    for number, other in enumerate(files, 2):
        assert omni.add_lora(LoRARequest(other.stem, number, other))
    assert loaded(omni) == {"pinned", "b"}
    assert_same_picture(draw(omni, request), with_first)


@pytest.mark.slow
def test_async_omni_with_an_encoder_on_its_own_device(checkpoint, files):
    async def use(omni):
        requests = [LoRARequest(path.stem, number, path) for number, path in enumerate(files, 1)]
        assert await asyncio.gather(*map(omni.add_lora, requests)) == [True, True]
        assert (await omni.pin_lora(2), await omni.remove_lora(1), await omni.list_loras()) == (True, True, [2])
        return [output async for output in omni.generate("a cat", **SETTINGS, lora_request=requests)]

    with AsyncOmni(checkpoint("flux1"), **ENGINE, encoder_devices=[1]) as omni:
        (output,) = asyncio.run(use(omni))
    assert_same_picture(output.images[0], stock_with(checkpoint("flux1"), REQUEST, *((each, 1, {}) for each in files)))
