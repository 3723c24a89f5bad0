"""One rank's background reads."""

import gc
import weakref
from queue import SimpleQueue

import pytest

from impasto.messages import FreeLora, ReadLora, Sleep, Wake
from tests.support.held_reads import held_read
from tests.support.loras import random_lora, save_lora
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.server import wait_until

REQUEST = plain_request("qwen-image", num_inference_steps=2)


class Reader:
    def __init__(self, rank):
        self.rank = rank
        self.held = rank.family.denoiser.adapters.held
        self.commands, self.answers = SimpleQueue(), SimpleQueue()
        rank.runner.loras.start(self.commands.get, self.answers.put)

    def lora(self, name):
        return self.rank.job("any", **REQUEST, lora=name).settings.loras[0]

    def answer(self):
        done = self.answers.get(timeout=180)
        return done.read, done.read_error


@pytest.fixture
def reader(checkpoint, stock, tmp_path):
    for name in ("a", "slow/b"):
        save_lora(random_lora(stock("qwen-image").pipe), tmp_path / f"{name}.safetensors")
    return Reader(Rank(checkpoint("qwen-image"), lora_dir=tmp_path, enable_sleep_mode=True))


def test_a_job_uses_what_was_read_and_freeing_lets_go_of_it(reader, tmp_path):
    lora = reader.lora("a")
    reader.commands.put(ReadLora(1, lora))
    assert reader.answer() == (1, None)
    fitted = weakref.ref(reader.held[lora.files])
    job = reader.rank.job("only", **REQUEST, lora="a")
    (tmp_path / "a.safetensors").unlink()
    assert not reader.rank.admit(job).failures
    gc.disable()  # a device's memory cannot wait for the collector
    try:
        reader.commands.put(FreeLora(1))
        wait_until(lambda: fitted() is None)
    finally:
        gc.enable()
    reader.commands.put(ReadLora(2, lora))
    assert reader.answer() == (2, "cannot be read (FileNotFoundError)")


@pytest.mark.parametrize("is_freed", [True, False], ids=["freed", "asleep"])
def test_a_read_that_was_given_up_leaves_nothing_on_the_device(is_freed, reader, tmp_path):
    slow = reader.lora("slow/b")
    with held_read(tmp_path / "slow/b.safetensors") as until_held:
        reader.commands.put(ReadLora(1, slow))
        until_held()
        if is_freed:
            reader.commands.put(FreeLora(1))
        else:
            reader.rank.runner.execute(Sleep())
            reader.rank.runner.execute(Wake())
        reader.commands.put(ReadLora(2, reader.lora("a")))
        assert reader.answer() == (2, None)
    assert reader.answer() == (1, None)
    assert list(reader.held) == [reader.lora("a").files]
