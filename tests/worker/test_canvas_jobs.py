"""A job that starts from a canvas is a job like any other: in batches, snapshots, previews, layouts and pools."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from impasto.config.stages import Stage
from impasto.errors import RequestError
from impasto.messages import Decode, Preview, Save, Step
from impasto.models.vae import Autoencoder
from impasto.worker.lanes import overlapping_stages, stage_meshes
from tests.support.canvases import canvas_request, sample_mask
from tests.support.rank import Rank
from tests.support.requests import as_file, plain_request
from tests.support.selection import slow, slow_except
from tests.support.server import Server
from tests.support.stages import generate, load_stages, pickled
from tests.support.stock import assert_same_picture, decode_picture, levels_apart

FAMILIES = ["z-image", "qwen-image", "qwen-edit", "flux1", "flux2-klein", "sd3-medium", "omnigen2", "hunyuan", "wan22"]
IN_BANDS = dict(vae_patch_parallel_size=2, vae_parallel_mode="spatial_shard_height")


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


def started(family, **changes):
    """A request that takes the last three of six steps."""
    return canvas_request(family, masked=True, num_inference_steps=6, strength=0.5) | changes


def mixed(family):
    return [plain_request(family), started(family, seed=1), started(family, seed=2, strength=0.8, mask=None)]


def finish(rank, job):
    """The course after each further step, and the result."""
    courses = [rank.runner.execute(Step([job.id])).courses[job.id]]
    while courses[-1].steps_left:
        courses.append(rank.runner.execute(Step([job.id])).courses[job.id])
    return courses, rank.runner.execute(Decode([job.id])).outputs[job.id].data


@pytest.mark.parametrize("family", slow_except(FAMILIES, "z-image"))
def test_it_shares_its_forwards_with_plain_requests(family, rank):
    own = rank(family)
    alone = [own.one(**request) for request in mixed(family)]
    denoising = own.runner.denoising
    with patch.object(denoising, "forward", wraps=denoising.forward) as forward:
        together = own.run(mixed(family))
    for ours, expected in zip(together, alone, strict=True):
        assert_same_picture(ours, expected)
    assert family == "wan22" or forward.call_count == 5  # the steps of the longest; Wan 2.2 has two networks


@pytest.mark.parametrize("family", slow_except(FAMILIES, "flux1", "wan22"))
def test_it_counts_the_steps_that_run_and_resumes_exactly(family, rank):
    own = rank(family)
    job = own.job("only", **started(family))
    own.admit(job)
    own.finish_preparing()
    first = own.runner.execute(Step([job.id])).courses[job.id]
    snapshot = own.runner.execute(Save([job.id])).snapshots[job.id]
    later, expected = finish(own, job)
    assert [(each.steps_done, each.steps) for each in (job.estimate, first, *later)] == [(at, 3) for at in range(4)]
    own.admit(replace(job, resume=snapshot))
    own.finish_preparing()
    courses, resumed = finish(own, job)
    assert courses == later
    np.testing.assert_array_equal(resumed, expected)


def test_the_demo_keeps_what_a_mask_keeps_in_its_previews_and_repaints_the_rest():
    own = Rank("demo")
    circle = Image.fromarray(own.one("a red circle on a white background", 1))
    right = Image.new("L", circle.size)
    right.paste(255, (64, 0, 128, 128))
    request = dict(prompt="a blue square on a black background", seed=1, pictures=[circle], mask=right, strength=0.95)
    job = replace(own.job("only", **request), previews=1)
    own.admit(job)
    while own.runner.execute(Step([job.id])).courses[job.id].preview is None:
        pass
    preview = own.runner.execute(Preview([job.id])).previews[job.id].data
    for picture in (preview, finish(own, job)[1]):
        change = np.abs(picture.astype(int) - np.array(circle))
        assert change[:, :48].mean() < 5 < change[:, 64:].mean()


@pytest.mark.parametrize("family", ["qwen-edit", "wan21"])
def test_the_vae_encodes_a_canvas_once_for_all_seeds_and_for_the_reference(family, checkpoint):
    own = Rank(checkpoint(family))
    request = started(family) | (dict(width=None, height=None) if family == "qwen-edit" else {})
    with patch.object(Autoencoder, "encode", autospec=True, side_effect=Autoencoder.encode) as encode:
        first, second = (own.one(**request | dict(seed=seed)) for seed in (1, 2))
    assert encode.call_count == 1
    assert levels_apart(first, second) > 20


@pytest.mark.parametrize("family", slow_except(FAMILIES, "sd3-medium"))
def test_its_stages_work_apart_and_each_holds_one_half_of_the_vae(family, rank):
    own = rank(family)
    encoding, denoising, decoding = (load_stages(own.model, own.config, [stage]) for stage in Stage)
    assert encoding.encoder.vae.stock.decoder is None
    assert decoding.decoder.vae.stock.encoder is None
    job = own.job("only", **started(family))
    ours, _ = generate(job, encoding.encoder, denoising.denoiser, decoding.decoder, carry=pickled)
    assert_same_picture(ours, own.one(**started(family)))


@pytest.mark.parametrize(
    "settings", [dict(enable_cpu_offload=True), slow(dict(enable_layerwise_offload=True)), slow(dict(compiled=True))]
)
def test_it_is_the_same_offloaded_and_needs_no_new_graph(settings, rank, checkpoint):
    own = Rank(checkpoint("flux1"), model_card="none", **settings)
    own.run([plain_request("flux1"), plain_request("flux1", width=64)])
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = own.run(mixed("flux1"))
    assert_same_picture(ours[1], rank("flux1").one(**mixed("flux1")[1]))
    assert not own.compiler.fallbacks.take()


def test_a_family_whose_encoder_has_no_vae_refuses_a_canvas(checkpoint):
    with patch("impasto.models.joint.ImageDecoder.autoencoder", None):
        own = Rank(checkpoint("ovis"))
    assert own.one(**plain_request("ovis")).std() > 10
    with pytest.raises(RequestError, match="cannot start from an input image"):
        own.family.encoder.run(own.job("only", **started("ovis")).settings)


def run_on_ranks(folder, layout, requests):
    own = Rank(folder, model_card="none", **layout)
    lanes = overlapping_stages(own.config, stage_meshes(own.model, frozenset(Stage), own.mesh), torch.device("cuda"))
    return own.run(requests), Stage.ENCODE in lanes


@pytest.mark.parametrize(
    ("family", "size", "layout", "has_a_lane"),
    [
        ("z-image", 2, dict(ulysses_degree=2, **IN_BANDS), True),
        slow("flux1", 2, dict(tensor_parallel_size=2), False),
        slow("qwen-image", 3, dict(tensor_parallel_size=3, vae_patch_parallel_size=2), False),
        slow("qwen-edit", 2, dict(ring_degree=2, **IN_BANDS), False),
        slow("sd3-medium", 2, dict(use_hsdp=True, hsdp_shard_size=2), False),
        slow("hunyuan", 2, dict(ulysses_degree=2), True),
        slow("wan22", 2, dict(cfg_parallel_size=2, **IN_BANDS), True),
        slow("wan21", 2, dict(tensor_parallel_size=2, **IN_BANDS), False),
    ],
)
def test_every_layout_gives_one_ranks_result(family, size, layout, has_a_lane, rank, checkpoint, world):
    answers = world(size).run(run_on_ranks, checkpoint(family), layout, mixed(family))
    assert [lane for _, lane in answers] == [has_a_lane] * size
    for index, expected in enumerate(rank(family).run(mixed(family))):
        (ours,) = [outputs[index] for outputs, _ in answers if outputs[index] is not None]
        assert_same_picture(ours, expected)


def edited(server, request):
    fields = {name: request[name] for name in ("seed", "strength", "num_inference_steps", "negative_prompt")}
    (picture,) = request["pictures"]
    answer = server.openai.images.edit(
        prompt=request["prompt"],
        image=as_file(picture),
        mask=as_file(sample_mask(picture.size)),
        size="128x96",
        extra_body=fields,
    )
    return decode_picture(answer.data[0].b64_json)


def test_a_text_to_image_server_takes_it_on_the_edits_route(server, rank):
    assert_same_picture(edited(server, started("qwen-image")), rank("qwen-image").one(**started("qwen-image")))


@pytest.mark.slow
def test_a_pool_encodes_the_canvas(checkpoint, rank):
    with Server(checkpoint("qwen-image"), "--dtype=float32", "--enforce-eager", "--encoder-devices=1") as pooled:
        assert_same_picture(edited(pooled, started("qwen-image")), rank("qwen-image").one(**started("qwen-image")))
