"""The package in examples/bria_family, installed by pip and served by the real command."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import pytest
import transformers

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.errors import ConfigError
from tests.support import text_encoders, tiny_pipelines
from tests.support.random_weights import randomise
from tests.support.requests import LONG_PROMPT
from tests.support.selection import slow
from tests.support.server import Server, impasto
from tests.support.stock import Stock, assert_same_picture, decode_picture, levels_apart

EXAMPLE = Path(__file__).parents[2] / "examples/bria_family"
SMALL = dict(height=48, width=80, num_inference_steps=4)  # 15 tokens, which two ranks share unevenly
REQUESTS = [
    dict(prompt="a cat", seed=0, height=32, width=48),  # the defaults, which guide against zeros
    dict(SMALL, prompt="a cat", seed=1, negative_prompt="blurry", guidance_scale=3.0, max_sequence_length=15),
    dict(SMALL, prompt=LONG_PROMPT, seed=2, guidance_scale=1.0, max_sequence_length=16),  # unguided, and cut short
    dict(SMALL, prompt="a dog", seed=3, negative_prompt="", height=70),  # rounded down
]


@pytest.fixture(scope="module")
def with_example(tmp_path_factory):
    """The environment of a process for which the example is installed."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    target = folder / "installed"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", target, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))}


def write_checkpoint(folder, scheduler):
    """A tiny Bria with random weights. Its two thetas are not the defaults, so that ignoring either shows."""
    transformer = diffusers.BriaTransformer2DModel(
        **tiny_pipelines.STREAMS,
        axes_dims_rope=tiny_pipelines.ROPE,
        joint_attention_dim=text_encoders.WIDTH,
        rope_theta=100,
        time_theta=5000,
    )
    text = text_encoders.t5(transformers.T5EncoderModel)
    pipeline = diffusers.BriaPipeline(transformer=transformer, scheduler=scheduler, vae=tiny_pipelines.kl_vae(), **text)
    for name in ("transformer", "vae", "text_encoder"):
        randomise(getattr(pipeline, name), f"bria/{name}")
    pipeline.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bria(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("bria"), diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))


def picture_of(response):
    assert response.status_code == 200, response.text
    return decode_picture(response.json()["data"][0]["b64_json"])


def assert_gives_stocks_pictures(server, folder):
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda request: server.generate(**request), REQUESTS))
    stock = Stock(folder)
    for request, response in zip(REQUESTS, responses, strict=True):
        assert_same_picture(picture_of(response), stock.pixels(**request))


@pytest.mark.parametrize(
    "layout",
    [
        "--usp=2 --enforce-eager",
        slow("--tensor-parallel-size=2 --enforce-eager"),
        slow("--cfg-parallel-size=2 --enforce-eager"),
        slow("--devices=0 --encoder-devices=1 --enforce-eager"),
        slow("--ring=2"),  # compiled
    ],
)
def test_it_gives_stocks_pictures_on_two_workers(layout, bria, with_example):
    with Server(bria, "--dtype=float32", *layout.split(), env=with_example) as server:
        assert_gives_stocks_pictures(server, bria)
        assert len(server.workers()) == 2
        assert "The defaults are the Bria pipeline's" in server.log  # the family's name
        assert "runs as its stock pipeline" not in server.log
        refusal = server.generate(prompt="a cat", clip_value=1.0)  # which the stock pipeline would take
        assert refusal.status_code == 400
        assert "clip_value" in refusal.json()["error"]["message"]


@pytest.mark.slow
def test_sigmas_replace_the_schedule(bria, with_example):
    expected = Stock(bria).pixels("a cat", 0, **SMALL)
    stocks_sigmas = [1.0, 0.667, 0.334, 0.001]
    with Server(bria, "--dtype=float32", "--enforce-eager", env=with_example) as server:
        same = server.generate(prompt="a cat", seed=0, sigmas=stocks_sigmas, **SMALL)
        other = server.generate(prompt="a cat", seed=0, sigmas=[1.0, 0.9, 0.8, 0.7], **SMALL)
    assert_same_picture(picture_of(same), expected)
    assert levels_apart(picture_of(other), expected) > 10


def test_without_the_package_the_checkpoint_cannot_run_on_two_ranks(bria):
    with pytest.raises(ConfigError, match="'BriaPipeline' runs as its stock pipeline, on one device"):
        open_model(build_config(model=bria, ulysses_degree=2))


def test_the_front_finds_the_family_without_importing_torch(with_example):
    script = "import sys; from impasto.catalog.registry import installed\n"
    script += "print(installed().families['BriaPipeline'].name, installed().faults, 'torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | with_example
    )
    assert result.stdout.strip() == "Bria () False", result.stderr


@pytest.mark.slow
def test_a_shift_by_size_gives_stocks_pictures_in_a_process_that_starts_afresh(with_example, tmp_path):
    folder = write_checkpoint(tmp_path, diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True))
    with Server(folder, "--dtype=float32", "--enforce-eager", env=with_example, cold=True) as server:
        assert_gives_stocks_pictures(server, folder)
        assert "runs as its stock pipeline" not in server.log


@pytest.mark.slow
def test_another_scheduler_stops_the_start(with_example, tmp_path):
    folder = write_checkpoint(tmp_path / "bria", diffusers.EulerDiscreteScheduler())
    result = impasto("generate", folder, "a cat", "-o", tmp_path / "cat.png", env=with_example)
    assert result.returncode != 0
    assert "Bria cannot run with the EulerDiscreteScheduler" in result.stderr


@pytest.fixture
def with_a_slip(with_example, tmp_path):
    """The environment of a process whose copy of the example has one piece of text replaced."""

    def edit(right, wrong):
        stages = shutil.copytree(EXAMPLE / "impasto_bria", tmp_path / "impasto_bria") / "stages.py"
        assert stages.read_text().count(right) == 1
        stages.write_text(stages.read_text().replace(right, wrong))
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path), with_example["PYTHONPATH"]])}

    return edit


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("steps = settings.num_inference_steps", "steps = step", 'stages.py", line'),
        slow("Stages(BriaEncoder, BriaDenoiser,", "Stages(BriaDenoiser, BriaEncoder,", "BriaEncoder as its Denoiser"),
        slow("Bria = Stages(", "Bria = BriaDenoiser or Stages(", "must be a Stages(encoder, denoiser, decoder)"),
        slow("self.networks =", "self.network =", "must set self.networks"),
        slow('t5(loader, "text_encoder")', 't5(loader, "text_encoder_2")', "the checkpoint has no text_encoder_2"),
        slow("last_hidden_state[0]", "last_hidden_state", "must be (tokens, width)"),
    ],
)
def test_an_authors_slip_stops_the_start_and_is_named(right, wrong, message, bria, with_a_slip, tmp_path):
    env = with_a_slip(right, wrong)
    result = impasto("generate", bria, "a cat", "--enforce-eager", "-o", tmp_path / "cat.png", env=env)
    assert result.returncode != 0
    assert message in result.stderr


def test_a_pools_decoder_that_cannot_decode_stops_the_start(bria, with_a_slip):
    broken = "class Broken(PackedImageDecoder):\n    decode = None\nBria = Stages(BriaEncoder, BriaDenoiser, Broken)"
    env = with_a_slip("Bria = Stages(BriaEncoder, BriaDenoiser, PackedImageDecoder)", broken)
    with Server(bria, "--enforce-eager", "--decoder-devices=1", env=env, wait=False) as server:
        assert server.process.wait(180) != 0
        assert "'NoneType' object is not callable" in server.log
