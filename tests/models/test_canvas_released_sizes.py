"""A canvas at released sizes, in bfloat16 on fake CUDA ranks: evidence of shapes, dtypes and placement only."""

import pytest
import torch

from tests.models.test_released_sizes import FAKE, LAYOUTS, join_fake_world, process, released  # noqa: F401
from tests.support.canvases import canvas_request
from tests.support.rank import Rank
from tests.support.released import RELEASED, FakeCuda, silence_streams
from tests.support.stages import prepare


def first_steps(folder, request, layout):
    join_fake_world(0)
    device = torch.device("cuda", 0)
    silence_streams()
    with FakeCuda() as cuda:
        rank = Rank(folder, device=device, **FAKE, **layout)
        denoiser = rank.family.denoiser
        job = rank.job("only", "a cat", 0, **request)
        state = prepare(denoiser, job, rank.family.encoder.run(job.settings))
        cuda.waits = []
        predictions = rank.runner.denoising.predict([state])
        for _ in range(3):
            denoiser.advance(state, *predictions)
        assert cuda.waits == []
    assert (state.latents.device, len(state.timesteps)) == (device, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [("flux2-dev", "tensor"), ("z-image", "sequence"), ("qwen-image", "hsdp"), ("wan22", "sequence")],
)
def test_a_canvas_stays_on_the_device_and_no_step_waits_for_it(family, layout, released, process):  # noqa: F811
    inputs = canvas_request(family, masked=True)
    request = RELEASED[family][1] | {name: inputs.get(name) for name in ("pictures", "mask", "video")}
    request |= dict(num_inference_steps=10, strength=0.5, num_frames=5 if request["video"] else 1)
    process.run(first_steps, released(family, True), request, LAYOUTS[layout])
