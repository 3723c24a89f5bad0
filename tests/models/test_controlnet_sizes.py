"""The released ControlNets' configs on 8 fake CUDA ranks: evidence of shapes, dtypes and placement alone."""

import json
from contextlib import closing
from itertools import product

import pytest
import torch

from tests.models.test_released_sizes import FAKE, LAYOUTS, join_fake_world
from tests.support.controlnets import ControlRank
from tests.support.released import RELEASED, FakeCuda, silence_streams, write_released
from tests.support.requests import sample_picture
from tests.support.stages import prepare
from tests.support.world import World

pytestmark = pytest.mark.slow

# With fewer blocks, and their classes' defaults for the rest, which are the released sizes.
CONFIGS = {
    "z-image": dict(
        _class_name="ZImageControlNetModel",
        control_layers_places=[0, 1],
        control_refiner_layers_places=[0, 1],
        add_control_noise_refiner="control_noise_refiner",
        control_in_dim=33,
    ),
    "qwen-image": dict(_class_name="QwenImageControlNetModel", num_layers=2),
    "flux1": dict(
        _class_name="FluxControlNetModel", num_layers=1, num_single_layers=1, guidance_embeds=True, num_mode=10
    ),
}


def one_step(folder, request, layout):
    join_fake_world(7)
    device = torch.device("cuda", 0)
    silence_streams()
    with FakeCuda() as cuda:
        rank = ControlRank(folder, device=device, controlnet=folder / "own", **FAKE, **layout)
        job = rank.job("only", "a cat", 0, control_image=sample_picture(), **request)
        state = prepare(rank.family.denoiser, job, rank.family.encoder.run(job.settings))
        rank.family.denoiser.branches(state)  # the modulation, which is no part of a graph
        uploads, cuda.waits = cuda.uploads, []
        ran = []
        rank.family.denoiser.controlnet.register_forward_hook(lambda *_: ran.append(True))
        rank.family.denoiser.advance(state, *rank.runner.denoising.predict([state]))
        assert cuda.uploads == uploads, "a CUDA graph cannot replay a copy from the host"
        assert cuda.waits == []
    assert ran
    assert {weight.device for weight in rank.family.parameters()} == {state.latents.device} == {device}
    assert state.control.picture.dtype == torch.bfloat16


@pytest.fixture(scope="module")
def fake_world():
    with closing(World(1)) as world:
        yield world


@pytest.mark.parametrize(("family", "layout"), list(product(CONFIGS, LAYOUTS)))
def test_a_controlled_step_stays_on_the_device(family, layout, checkpoint, fake_world, tmp_path):
    folder = write_released(family, checkpoint(family), tmp_path / "model", shallow=True)
    (folder / "own").mkdir()
    (folder / "own/config.json").write_text(json.dumps(CONFIGS[family]))
    request = RELEASED[family][1] | (dict(control_mode=3) if family == "flux1" else {})
    fake_world.run(one_step, folder, request, LAYOUTS[layout])
