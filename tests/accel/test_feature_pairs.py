"""Every pair of an opt-in feature with another, or with a layout, works on real ranks or is refused at start-up."""

from itertools import combinations, product

import numpy as np
import pytest

from impasto.config.build import build_config
from impasto.errors import ConfigError
from tests.support.loras import random_lora, save_lora
from tests.support.rank import Rank
from tests.support.requests import mixed_requests
from tests.support.selection import slow
from tests.support.stock import assert_same_picture

FEATURES = {
    "offload": dict(enable_cpu_offload=True),
    "layers": dict(enable_layerwise_offload=True),
    "cache": dict(cache_backend="step_cache", cache_config=dict(threshold=100)),
    "lora": {},
    "int8": dict(quantization="int8"),
    "fp8": dict(quantization="fp8"),
}
LAYOUTS = {
    "ulysses": dict(ulysses_degree=2),
    "ring": dict(ring_degree=2),
    "cfg": dict(cfg_parallel_size=2, vae_patch_parallel_size=2),
    "tensor": dict(tensor_parallel_size=2),
    "hsdp": dict(use_hsdp=True, hsdp_shard_size=2),
}
QUANTIZED, EXACT = {"int8", "fp8"}, {"offload", "layers", *LAYOUTS}
PAIRS = [pair for pair in (*combinations(FEATURES, 2), *product(FEATURES, LAYOUTS)) if set(pair) != QUANTIZED]
REFUSED = [(feature, "hsdp") for feature in ("offload", "layers", "int8", "fp8")]
WORKING = [pair for pair in PAIRS if pair not in REFUSED]
QUICK = [
    ("offload", "ulysses"),
    ("layers", "ring"),
    ("cache", "cfg"),
    ("lora", "hsdp"),
    ("int8", "tensor"),
    ("lora", "fp8"),
]
REQUESTS = [request | dict(num_inference_steps=5) for request in mixed_requests("qwen-image")[:2]]


def settings_of(names, adapter=None):
    settings = {key: value for name in names for key, value in (FEATURES | LAYOUTS)[name].items()}
    return settings | (dict(lora_dir=adapter.parent) if "lora" in names else {})


def three_calls(folder, names, adapter):
    """One request, a batch, and the first again."""
    rank = Rank(folder, **settings_of(names, adapter))
    first, second = (request | (dict(lora={"name": adapter.stem}) if "lora" in names else {}) for request in REQUESTS)
    return [rank.one(**first), rank.run([first, second])[0], rank.one(**first)]


@pytest.fixture(scope="module")
def adapter(stock, tmp_path_factory):
    return save_lora(random_lora(stock("qwen-image").pipe), tmp_path_factory.mktemp("loras") / "style.safetensors")


@pytest.mark.parametrize("pair", [pair if pair in QUICK else slow(pair) for pair in WORKING], ids="-".join)
def test_a_pair_gives_the_picture_of_its_lossy_members(pair, checkpoint, adapter, world):
    folder = checkpoint("qwen-image")
    arguments = folder, pair, adapter
    first, batched, again = world(2).run(three_calls, *arguments)[0] if pair[1] in LAYOUTS else three_calls(*arguments)
    expected = three_calls(folder, set(pair) - EXACT, adapter)[0]
    np.testing.assert_array_equal(again, first)
    for picture in (first, batched):
        if QUANTIZED.isdisjoint(pair):
            assert_same_picture(picture, expected)
        else:  # rounding to eight bits magnifies the last digits, and each tensor rank has its own scales
            assert np.abs(picture.astype(int) - expected).mean() < 0.2 * expected.std()


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_hsdp_refuses_what_would_change_its_weights(pair):
    with pytest.raises(ConfigError, match="does not work with use_hsdp"):
        build_config(**settings_of(pair))
