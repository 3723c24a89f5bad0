"""A request with a control picture, against the stock ControlNet pipelines."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from impasto.accel.graphs import _holding, _signature
from impasto.accel.parking import held_bytes
from impasto.messages import Save, Sleep, Step, Wake
from impasto.models.residuals import ControlledBranch
from impasto.parallel.group import SequenceGroup
from tests.support.controlnets import (
    CASES,
    ONE_OF_EACH,
    ControlRank,
    base_folder,
    controlled_request,
    controlled_stock,
    lone_file,
    mixed_batch,
    new_controlnet,
)
from tests.support.loras import random_lora, save_lora
from tests.support.rank import Rank
from tests.support.requests import sample_picture
from tests.support.selection import slow_except
from tests.support.stages import generate, pickled
from tests.support.stock import assert_same_picture, levels_apart


@pytest.fixture(scope="module")
def ranks(run_folder):
    return cache(lambda name: ControlRank.of(name, run_folder))


@pytest.fixture(scope="module")
def stocks(run_folder):
    return cache(lambda name: controlled_stock(name, run_folder))


def without_control(request):
    return {name: value for name, value in request.items() if not name.startswith("control")}


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_stock_pipelines_picture(name, ranks, stocks):
    request = controlled_request(name)
    picture = ranks(name).one(**request)
    assert_same_picture(picture, stocks(name).pixels(**request))
    np.testing.assert_allclose(ranks(name).one(**request, decode=False), stocks(name).latents(**request), atol=2e-4)
    assert levels_apart(picture, ranks(name).one(**request | dict(control_image=sample_picture(4)))) > 10


@pytest.mark.parametrize("name", ["qwen", "flux-union"])
def test_the_scale_and_the_range_of_steps_are_stocks(name, ranks, stocks):
    asked = dict(controlnet_conditioning_scale=0.6, control_guidance_start=0.2, control_guidance_end=0.7)
    request = controlled_request(name, num_inference_steps=5, **asked)
    assert_same_picture(ranks(name).one(**request), stocks(name).pixels(**request))


def test_z_image_takes_a_range_of_steps_too(ranks, stocks):
    """Its stock pipeline has none, so there the residuals of the other steps are dropped."""
    request = controlled_request("z-2.1", controlnet_conditioning_scale=0.9)
    in_range = iter([False, True, True, False])
    with stocks("z-2.1").pipe.controlnet.register_forward_hook(lambda _, __, output: output if next(in_range) else {}):
        expected = stocks("z-2.1").pixels(**request)
    assert_same_picture(ranks("z-2.1").one(**request, control_guidance_start=0.25, control_guidance_end=0.8), expected)


def test_flux_with_a_control_picture_has_its_controlnet_pipelines_default_guidance(ranks, stocks):
    request = controlled_request("flux-union")
    del request["guidance_scale"]
    assert_same_picture(ranks("flux-union").one(**request), stocks("flux-union").pixels(**request))
    assert ranks("flux-union").job("plain", **without_control(request)).settings.guidance_scale == 3.5


@pytest.mark.parametrize("name", slow_except(CASES, "z-2.0", "flux-union"))
def test_a_lone_file_gives_its_folders_picture(name, ranks, run_folder, tmp_path):
    rank = ControlRank.of(name, run_folder, controlnet=lone_file(name, tmp_path / "union.safetensors"))
    request = controlled_request(name)
    assert np.array_equal(rank.one(**request), ranks(name).one(**request))


@pytest.mark.parametrize("name", slow_except(ONE_OF_EACH, "z-2.1"))
def test_a_saved_controlnet_pipeline_runs_as_its_family(name, ranks, stocks, tmp_path):
    stocks(name).pipe.save_pretrained(tmp_path)
    rank = ControlRank(tmp_path)
    request = controlled_request(name)
    assert np.array_equal(rank.one(**request), ranks(name).one(**request))
    assert rank.runner.weight_bytes() == ranks(name).runner.weight_bytes()


@pytest.mark.parametrize("name", slow_except(CASES, *ONE_OF_EACH))
def test_controlled_and_plain_rows_share_a_forward_and_keep_their_pictures(name, ranks, run_folder):
    rank = ranks(name)
    requests = mixed_batch(name)
    forwards = []

    def note(_, inputs):
        forwards.append({isinstance(row, ControlledBranch) for row in inputs[0]})

    with rank.family.denoiser.networks[0].register_forward_pre_hook(note):
        together = rank.run(requests, join_at=(0, 0, 1, 1))
    assert len(forwards) == 6
    assert {True, False} in forwards
    for request, picture in zip(requests, together, strict=True):
        assert_same_picture(picture, rank.one(**request))
    assert np.array_equal(rank.one(**requests[1]), Rank(base_folder(name, run_folder)).one(**requests[1]))


@pytest.mark.parametrize(("name", "tokens"), [("qwen", 9), ("flux-union", 9), ("z-2.1", 18)])
def test_the_controlnet_sees_no_plain_row_and_runs_once_for_branches_that_share_it(name, tokens, ranks):
    rank = ranks(name)
    controlled, plain, *_ = mixed_batch(name)
    seen = []
    embed = rank.family.denoiser.controlnet.embed_control
    with embed.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0]))):
        rank.run([plain, controlled | dict(controlnet_conditioning_scale=0)])
        assert not seen
        rank.run([plain, controlled | dict(control_guidance_end=0.4)])
    assert sum(seen) == tokens


def test_a_controlled_step_counts_as_more_tokens_and_no_other_does(ranks):
    rank = ranks("qwen")
    request = controlled_request("qwen", control_guidance_end=0.25)
    jobs = [rank.job("controlled", **request), rank.job("plain", **without_control(request))]
    ids = [job.id for job in jobs]
    extra = 47  # two blocks for the transformer's three, on two rows of 35 tokens
    assert jobs[0].tokens - jobs[1].tokens == extra
    answers = [rank.admit(*jobs), *(rank.runner.execute(Step(ids)) for _ in range(3))]
    assert [done.courses[ids[0]].tokens - done.courses[ids[1]].tokens for done in answers] == [extra, 0, 0, 0]
    rank.runner.denoising.jobs.clear()


def test_a_control_picture_is_encoded_once_for_all_seeds_and_passes_as_plain_data(ranks, stocks):
    rank = ranks("flux-double")
    family = rank.family
    passes = []
    with family.encoder.vae.stock.encoder.register_forward_hook(lambda *_: passes.append(1)):
        for seed in (1, 2):
            request = controlled_request("flux-double", seed=seed, control_image=sample_picture(9))
            picture, _ = generate(rank.job("a", **request), family.encoder, family.denoiser, family.decoder, pickled)
            assert_same_picture(picture, stocks("flux-double").pixels(**request))
    assert len(passes) == 1


@pytest.mark.parametrize("variant", slow_except(["Img2Img", "Inpaint"], "Inpaint"))
def test_a_control_picture_combines_with_strength_and_a_mask_as_in_stock(variant, ranks, run_folder):
    request = controlled_request("flux-union", pictures=[sample_picture(5, (112, 80))], num_inference_steps=6)
    request |= dict(strength=0.7, control_guidance_end=0.6)
    del request["true_cfg_scale"], request["negative_prompt"]  # which these pipelines lack
    mask = None
    if variant == "Inpaint":
        mask = Image.new("L", (112, 80))
        mask.paste(255, (32, 16, 96, 64))
    stock = controlled_stock("flux-union", run_folder, variant)
    expected = stock.pixels(**request, **({"mask_image": mask} if mask else {}))
    assert_same_picture(ranks("flux-union").one(**request, mask=mask), expected)


@pytest.mark.parametrize("name", slow_except(ONE_OF_EACH, "z-2.1"))
def test_a_lora_changes_the_transformer_and_leaves_the_controlnets_layers_of_the_same_names(name, run_folder, tmp_path):
    stock = controlled_stock(name, run_folder)
    path = save_lora(random_lora(stock.pipe), tmp_path / "style.safetensors")
    request = controlled_request(name)
    unadapted = stock.pixels(**request)
    stock.pipe.transformer.load_lora_adapter(path.parent, weight_name=path.name)
    expected = stock.pixels(**request)
    assert levels_apart(expected, unadapted) > 10
    assert_same_picture(ControlRank.of(name, run_folder, lora_path=path).one(**request), expected)
    others = [without_control(request), request]
    adapted = request | dict(lora={"name": path.name})
    *_, beside, picture = ControlRank.of(name, run_folder, lora_dir=tmp_path).run([*others, adapted])
    assert_same_picture(picture, expected)
    assert_same_picture(beside, unadapted)


@pytest.mark.parametrize("name", slow_except(["z-1.0", "z-2.0", "z-2.1"], "z-2.1"))
def test_what_z_images_controlnet_shares_with_the_transformer_is_held_once(name, ranks, run_folder):
    own = sum(weight.nbytes for weight in new_controlnet(name).parameters())
    assert ranks(name).runner.weight_bytes() == Rank(base_folder(name, run_folder)).runner.weight_bytes() + own


@pytest.mark.parametrize("name", ONE_OF_EACH)
@torch.no_grad()
def test_one_cuda_graph_serves_other_control_pictures_and_scales(name, ranks):
    rank = ranks(name)
    denoiser = rank.family.denoiser
    other = dict(control_image=sample_picture(7), controlnet_conditioning_scale=0.3)
    captured, later = (denoiser.branches(rank.state(**controlled_request(name, **each))) for each in ({}, other))
    tensors = []
    assert _signature(captured, []) == _signature(later, tensors)
    replayed = denoiser(_holding(captured, iter(tensors)), SequenceGroup())
    torch.testing.assert_close(replayed, denoiser(later, SequenceGroup()), atol=1e-4, rtol=0)


def test_a_snapshot_goes_on_to_the_same_picture(ranks):
    rank = ranks("qwen")
    request = controlled_request("qwen", control_guidance_end=0.75)
    rank.one(**request)
    job = rank.job("moved", **request)
    rank.admit(job)
    rank.runner.execute(Step([job.id]))
    snapshot = rank.runner.execute(Save([job.id])).snapshots[job.id]
    rank.runner.denoising.jobs.clear()
    rank.admit(replace(job, resume=snapshot))
    state = rank.runner.denoising.jobs[job.id].state
    for _ in range(3):
        rank.runner.execute(Step([job.id]))
    rank.runner.denoised.held.clear()
    assert np.array_equal(state.latents.numpy(), rank.latents[0])


def test_the_step_cache_never_extrapolates_across_an_end_of_the_range(run_folder):
    cache_config = dict(threshold=1000, max_warmup_steps=2)
    rank = ControlRank.of("qwen", run_folder, cache_backend="tea_cache", cache_config=cache_config)

    def skipped_steps(**settings):
        job = rank.job("only", **controlled_request("qwen", num_inference_steps=16, **settings))
        rank.admit(job)
        return {step for step in range(16) if rank.runner.execute(Step([job.id])).skipped}

    assert {4, 5} <= skipped_steps()
    skipped = skipped_steps(control_guidance_end=0.25)
    assert skipped and skipped.isdisjoint({4, 5})


@pytest.mark.parametrize("name", slow_except(ONE_OF_EACH, "z-2.1"))
@pytest.mark.parametrize("feature", ["enable_cpu_offload", "enable_layerwise_offload", "enable_sleep_mode"])
def test_weights_that_leave_the_device_give_the_same_pictures(name, feature, ranks, run_folder):
    rank = ControlRank.of(name, run_folder, **{feature: True})
    requests = mixed_batch(name)[:2]
    if feature == "enable_sleep_mode":
        rank.runner.execute(Sleep())
        rank.runner.execute(Wake())
    for picture, expected in zip(rank.run(requests), ranks(name).run(requests), strict=True):
        assert_same_picture(picture, expected)


def test_with_cpu_offload_the_controlnet_and_the_transformer_do_not_push_each_other_out(run_folder):
    rank = ControlRank.of("qwen", run_folder, enable_cpu_offload=True)
    denoiser = rank.family.denoiser
    resident = []
    with denoiser.register_forward_hook(lambda *_: resident.append(len(rank.family.offload._resident))):
        rank.one(**controlled_request("qwen"))
    assert set(resident) == {len(denoiser.networks[0].blocks) + len(denoiser.controlnet.blocks)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(
    "lossy", [dict(quantization="int8"), dict(quantization="fp8"), dict(dtype="bfloat16")], ids=str
)
def test_fewer_bits_shrink_the_controlnet_and_keep_its_effect(name, lossy, ranks, run_folder):
    rank = ControlRank.of(name, run_folder, **lossy)
    request = controlled_request(name)
    other = request | dict(control_image=sample_picture(4))
    picture = rank.one(**request).astype(float)
    assert np.abs(picture - ranks(name).one(**request)).mean() < 0.6 * np.abs(picture - ranks(name).one(**other)).mean()
    ours, exact = (held_bytes(each.family.denoiser.controlnet.parameters()) for each in (rank, ranks(name)))
    assert ours < 0.6 * exact
