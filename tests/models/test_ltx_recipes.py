"""LTX-2.3 and 2.5: a first frame, the distilled schedule, two stages, the duration head and the diffusion decoder."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from safetensors.torch import load_file, save_file

from impasto.catalog.original_names import renamed
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.engine import Engine
from impasto.families.ltx2.diffusion_decoder import neighbourhood_attention
from impasto.messages import Decode, Drop, Preview, Save, Step
from impasto.request import Request
from tests.support.families.ltx import NO_GUIDANCE
from tests.support.loras import random_lora, save_lora
from tests.support.original_layout import to_original
from tests.support.rank import Rank
from tests.support.requests import LONG_PROMPT, as_file, plain_request, sample_picture
from tests.support.selection import slow
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_clip, assert_same_picture, levels_apart

DISTILLED = dict(NO_GUIDANCE, sigmas=DISTILLED_SIGMA_VALUES)
CLIP = dict(prompt="a cat", seed=3, height=64, width=96, num_frames=9, max_sequence_length=128)
LARGE = dict(CLIP, height=128, width=192, two_stage=True)
FIRST_FRAME = dict(pictures=[sample_picture(size=(101, 71))])
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family)))


@pytest.fixture(scope="module")
def second_stage(checkpoint, stock, tmp_path_factory):
    """For an undistilled checkpoint: an upsampler that lies elsewhere, and an adapter that changes its text too."""

    @cache
    def parts(family):
        weights = random_lora(stock(family).pipe, ("transformer", "connectors"))
        path = save_lora(weights, tmp_path_factory.mktemp("lora") / "distilled.safetensors")
        return dict(upsampler=checkpoint("ltx25") / "latent_upsampler", distilled_lora=path)

    return parts


def two_stage_settings(upsampler, distilled_lora):
    paths = dict(latent_upsampler=str(upsampler), distilled_lora=str(distilled_lora))
    return dict(model_class_name="LTX2TwoStagePipeline", component_paths=paths)


def assert_as_stock(output, expected):
    assert_same_picture(output.data, (expected.frames[0] * 255).round().astype(np.uint8))
    sound = expected.audio[0].numpy()
    assert 0.01 < sound.std() < 0.8
    np.testing.assert_allclose(output.sound.samples, sound, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ltx23", {}),
        slow("ltx2", dict(use_cross_timestep=False)),
        slow("ltx23", dict(image_crf=0, num_frames=20, height=96)),
    ],
)
def test_a_picture_is_the_first_frame_as_in_stock(family, settings, rank, stock):
    request = plain_request(family, **FIRST_FRAME, **settings)
    assert_as_stock(*rank(family).outputs([request]), stock(family).call(**request, output_type="np"))


def test_a_sampler_that_adds_noise_leaves_the_first_frame(rank):
    euler, stochastic = (
        rank("ltx25").one(**CLIP, **FIRST_FRAME, num_inference_steps=2, sample_solver=name, decode=False)
        for name in ("euler", "stochastic")
    )
    assert np.array_equal(euler[:, :, 0], stochastic[:, :, 0])
    assert not np.allclose(euler[:, :, 1], stochastic[:, :, 1], atol=0.1)


@pytest.mark.parametrize("request_", [LARGE, LARGE | FIRST_FRAME, slow(CLIP), slow(LARGE | dict(stage_2_sigmas=[0.5]))])
def test_a_distilled_checkpoint_follows_its_recipe_unasked(request_, rank, stock):
    assert_as_stock(*rank("ltx25").outputs([request_]), stock("ltx25").call(**request_, **DISTILLED, output_type="np"))


@pytest.mark.parametrize(("family", "inputs"), [("ltx23", FIRST_FRAME), slow("ltx2", {})])
def test_only_the_second_stage_has_the_distilled_lora(family, inputs, checkpoint, second_stage, stock, rank):
    parts = second_stage(family)
    ours = Rank(checkpoint(family), **two_stage_settings(**parts))
    large = plain_request(family, height=128, width=192, num_inference_steps=2, **inputs)
    small = plain_request(family, two_stage=False)
    refined, plain = ours.outputs([large, small], join_at=[0, 1])  # rows of both kinds share forwards
    assert_as_stock(refined, Stock(checkpoint(family)).call(**large, **parts, two_stage=True, output_type="np"))
    assert_same_picture(plain.data, rank(family).one(**small))
    without = stock(family).pixels(**large, upsampler=parts["upsampler"], two_stage=True)
    assert levels_apart(refined.data, without) > 5


@pytest.mark.slow
def test_a_requests_lora_acts_in_both_stages(checkpoint, second_stage, stock, tmp_path):
    settings = two_stage_settings(**second_stage("ltx2"))
    path = save_lora(random_lora(stock("ltx2").pipe, ("transformer", "connectors"), seed=1), tmp_path / "a.safetensors")
    request = plain_request("ltx2", height=128, width=128, num_inference_steps=2)
    merged = Rank(checkpoint("ltx2"), lora_path=path, **settings).one(**request)
    ours = Rank(checkpoint("ltx2"), lora_dir=tmp_path, **settings)
    assert_same_picture(ours.one(**request, lora={"name": "a"}), merged)
    assert levels_apart(ours.one(**request), merged) > 5


@pytest.mark.slow
def test_the_full_transformer_of_2_5_gets_its_own_schedule(checkpoint, second_stage, tmp_path):
    folder = shutil.copytree(checkpoint("ltx25"), tmp_path / "model")
    full = shutil.copytree(folder / "transformer", folder / "transformer_full")
    save_file({key: weight * 0.9 for key, weight in load_file(full / WEIGHTS).items()}, full / WEIGHTS)
    lora = shutil.copy(
        second_stage("ltx25")["distilled_lora"], folder / "ltx-2.5-22b-distilled-lora-450-bf16.safetensors"
    )
    reference = Stock(folder)
    pipe = reference.pipe
    pipe.transformer = type(pipe.transformer).from_pretrained(full)
    pipe.scheduler = type(pipe.scheduler).from_config(
        pipe.scheduler.config, use_dynamic_shifting=True, shift_terminal=0.1
    )
    request = plain_request("ltx25", height=128, width=128)
    one_stage = Rank(folder, component_paths=dict(transformer=str(full))).one(**request)
    assert_same_picture(one_stage, reference.pixels(**request))
    two_stages = Rank(folder, model_class_name="LTX2TwoStagePipeline").one(**request)
    assert_same_picture(two_stages, reference.pixels(**request, two_stage=True, distilled_lora=lora))


@pytest.mark.slow
@pytest.mark.parametrize("rational", [False, True])
def test_an_upsampler_may_be_the_makers_one_file(rational, checkpoint, stock, tmp_path):
    torch.manual_seed(0)
    network = diffusers.LTX2LatentUpsamplerModel(128, 32, 2, use_rational_resampler=rational)
    network.save_pretrained(tmp_path / "folder")
    file = shutil.copy(tmp_path / "folder" / WEIGHTS, tmp_path / "ltx-spatial-upscaler.safetensors")
    ours = Rank(checkpoint("ltx25"), component_paths=dict(latent_upsampler=str(file))).one(**LARGE)
    assert_same_picture(ours, stock("ltx25").pixels(**LARGE, **DISTILLED, upsampler=tmp_path / "folder"))


def test_the_course_and_the_previews_run_through_both_stages(rank):
    ours = rank("ltx25")
    job = ours.job("a", **LARGE, stage_1_sigmas=[1.0, 0.6], stage_2_sigmas=[0.8, 0.4], guidance_scale=2.0)
    course = ours.admit(replace(job, previews=3)).courses[job.id]
    assert course.phases == job.estimate.phases == ((2, 2, 2 * 12), (2, 1, 48))
    seen = []
    previews = []
    while course.stage is Stage.DENOISE:
        seen.append((course.steps_done, course.steps, course.rows, course.tokens))
        course = ours.runner.execute(Step([job.id])).courses[job.id]
        if course.preview is not None:
            previews.append(ours.runner.execute(Preview([job.id])).previews[job.id].data)
    assert seen == [(0, 4, 2, 2 * 21), (1, 4, 2, 2 * 21), (2, 4, 1, 57), (3, 4, 1, 57)]  # with 9 tokens of sound
    final = ours.runner.execute(Decode([job.id])).outputs[job.id].data
    assert [preview.shape for preview in previews] == [final.shape] * 3
    errors = [np.abs(preview.astype(int) - final).mean() for preview in previews]
    assert errors[2] < min(errors[:2])


@pytest.mark.parametrize(("steps", "sampler"), [(2, "unipc"), slow(1, "euler"), slow(4, "heun"), slow(3, "stochastic")])
def test_a_job_goes_on_from_a_snapshot_in_either_stage(steps, sampler, rank):
    ours = rank("ltx25")
    request = dict(LARGE, **FIRST_FRAME, stage_1_sigmas=[1.0, 0.6], sample_solver=sampler, decode=False)
    job = ours.job("a", **request)
    ours.admit(job)
    for _ in range(steps):
        ours.runner.execute(Step([job.id]))
    snapshot = ours.runner.execute(Save([job.id])).snapshots[job.id]
    ours.runner.execute(Drop([job.id]))
    course = ours.admit(replace(job, resume=snapshot)).courses[job.id]
    assert (course.steps_done, course.steps) == (steps, job.estimate.steps)
    for _ in range(course.steps_left):
        ours.runner.execute(Step([job.id]))
    assert np.array_equal(ours.runner.execute(Decode([job.id])).outputs[job.id].data, ours.one(**request))


@pytest.mark.slow
def test_the_step_cache_guesses_nothing_across_the_stages(checkpoint):
    ours = Rank(checkpoint("ltx25"), cache_backend="tea_cache", cache_config=dict(threshold=1000, max_warmup_steps=1))
    job = ours.job("a", **LARGE)
    ours.admit(job)
    skipped = [step for step in range(11) if ours.runner.execute(Step([job.id])).skipped]
    assert skipped
    assert max(skipped) < 7


@pytest.mark.parametrize("settings", [dict(min_seconds=0.3, max_seconds=3.0), slow(dict(LARGE, max_seconds=4.0))])
def test_the_duration_head_chooses_the_length_as_in_stock(settings, rank, stock):
    request = {name: value for name, value in (CLIP | settings).items() if name != "num_frames"}
    request |= dict(prompt=LONG_PROMPT, sigmas=[1.0, 0.5])
    (output,) = rank("ltx25").outputs([request])
    assert_as_stock(output, stock("ltx25").call(**request, **NO_GUIDANCE, output_type="np"))
    assert 9 < len(output.data) < rank("ltx25").job("a", **request).settings.num_frames


@pytest.mark.parametrize(("sides", "kernel"), [((5, 9, 17), (3, 7, 7)), ((11, 12, 3), (11, 4, 3))])
def test_neighbourhood_attention_equals_attention_under_its_mask(sides, kernel):
    query, key, value = torch.randn(3, *sides, 2, 4, generator=torch.Generator().manual_seed(0))
    places = torch.cartesian_prod(*map(torch.arange, sides))
    size = torch.tensor(kernel)
    offsets = places - (places - size // 2).clamp(min=0).minimum(torch.tensor(sides) - size)[:, None]
    flat = (each.flatten(0, 2).transpose(0, 1) for each in (query, key, value))
    mask = ((offsets >= 0) & (offsets < size)).all(-1)
    expected = torch.nn.functional.scaled_dot_product_attention(*flat, mask, scale=1.0).transpose(0, 1)
    torch.testing.assert_close(neighbourhood_attention(query, key, value, kernel).flatten(0, 2), expected)


@pytest.mark.slow
def test_a_modular_2_5_decodes_by_diffusion_as_in_stock(checkpoint, stock, rank, tmp_path):
    folder = shutil.copytree(checkpoint("ltx25"), tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    index["diffusion_decoder"] = ["diffusers", "LTX2VideoDiffusionDecoderModel"]
    modular = {
        name: [*entry, dict(pretrained_model_name_or_path=str(folder), subfolder=name, type_hint=entry)]
        for name, entry in index.items()
        if isinstance(entry, list) and all(entry)
    }
    (folder / "modular_model_index.json").write_text(json.dumps(dict(modular, _class_name="LTX25ModularPipeline")))
    (folder / "model_index.json").unlink()
    request = dict(CLIP, **FIRST_FRAME, sigmas=[1.0, 0.5])
    generator = torch.Generator().manual_seed(request["seed"])
    arguments = {name: value for name, value in request.items() if name not in ("seed", "pictures")}
    pipe = diffusers.LTX2ImageToVideoPipeline(**stock("ltx25").pipe.components)
    latents = pipe(*request["pictures"], **arguments, **NO_GUIDANCE, generator=generator, output_type="latent").frames
    decoder = diffusers.LTX2VideoDiffusionDecoderModel.from_pretrained(folder / "diffusion_decoder")
    decode = diffusers.LTX2VideoDiffusionDecodePipeline(decoder, pipe.scheduler)
    expected = decode(latents, generator, output_type="np", denormalize=False).frames[0]
    ours = Rank(folder)
    assert_same_picture(ours.one(**request), (expected * 255).round().astype(np.uint8))
    assert np.array_equal(ours.one(**request, use_diffusion_decoder=False), rank("ltx25").one(**request))


@pytest.mark.slow
def test_a_vae_of_four_levels_is_read_under_its_makers_names(checkpoint, rank, tmp_path):
    rules = {
        r"down_blocks\.(\d)(\.downsamplers\.0)?": lambda match: f"down_blocks.{2 * int(match[1]) + bool(match[2])}",
        r"up_blocks\.(\d)(\.upsamplers\.0)?": lambda match: f"up_blocks.{2 * int(match[1]) + 2 - bool(match[2])}",
        r"encoder\.mid_block": "encoder.down_blocks.8",
        r"decoder\.mid_block": "decoder.up_blocks.0",
        "resnets": "res_blocks",
        "latents_mean": "per_channel_statistics.mean-of-means",
        "latents_std": "per_channel_statistics.std-of-means",
    }
    folder = checkpoint("ltx25")
    weights = {renamed(key, rules): weight for key, weight in load_file(folder / "vae" / WEIGHTS).items()}
    save_file(weights, tmp_path / "vae.safetensors")
    original = to_original("LTX2VideoTransformer3DModel", load_file(folder / "transformer" / WEIGHTS))
    save_file(original, tmp_path / "ltx-2.5-22b-distilled.safetensors")
    files = dict(vae=str(tmp_path / "vae.safetensors"), transformer=str(tmp_path / "ltx-2.5-22b-distilled.safetensors"))
    request = LARGE | FIRST_FRAME
    assert np.array_equal(Rank(folder, component_paths=files).one(**request), rank("ltx25").one(**request))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        dict(encoder_devices=[1], decoder_devices=[1]),
        dict(elastic=True, num_replicas=2),
        dict(enable_sleep_mode=True, enable_layerwise_offload=True),
    ],
    ids=["pools", "elastic", "sleep"],
)
def test_two_stages_are_one_request_of_an_engine(settings, checkpoint, second_stage):
    parts = second_stage("ltx23")
    request = plain_request("ltx23", height=128, width=192, num_inference_steps=2, **FIRST_FRAME)
    expected = Stock(checkpoint("ltx23")).call(**request, **parts, two_stage=True, output_type="np")
    sent = Request(request.pop("prompt"), request, seed=request.pop("seed"), pictures=request.pop("pictures"))
    config = build_config(
        model=checkpoint("ltx23"), dtype="float32", enforce_eager=True, **two_stage_settings(**parts), **settings
    )
    progress = []
    with closing(Engine(config)) as engine:
        engine.started.result()
        if config.enable_sleep_mode:
            engine.set_asleep(True).result()
            engine.set_asleep(False).result()
        assert_as_stock(*engine.submit(sent, lambda *point: progress.append(point)).result().outputs, expected)
    assert progress[-5:] == [(step, 5) for step in range(1, 6)]


@pytest.mark.slow
def test_a_video_job_has_the_length_that_the_head_chose(checkpoint, stock, tmp_path):
    settings = dict(height=128, width=128, max_sequence_length=128, two_stage=True, max_seconds=4.0, seed=1)
    expected = stock("ltx25").pixels("a cat", **settings, **DISTILLED)
    flags = ("--dtype=float32", "--enforce-eager", "--video-store", tmp_path, "--max-steps=11")
    with Server(checkpoint("ltx25"), *flags) as server:
        job = server.openai.videos.create(prompt="a cat", extra_body=settings)
        job = server.openai.videos.poll(job.id, poll_interval_ms=20)
        assert_same_clip(server.openai.videos.download_content(job.id).content, expected, 24)
        longer = server.http.post(
            "/v1/videos", json=dict(settings, prompt="a cat", stage_2_sigmas=[0.9, 0.7, 0.5, 0.3])
        )
    assert (job.num_frames, job.seconds) == (len(expected), f"{len(expected) / 24:.4g}")
    assert (longer.status_code, "--max-steps" in longer.text) == (400, True)


@pytest.mark.slow
def test_a_first_frame_of_a_usual_size_arrives_over_http(checkpoint, rank, tmp_path):
    picture = sample_picture(size=(1280, 720))
    settings = dict(CLIP, num_inference_steps=2)
    with Server(checkpoint("ltx25"), "--dtype=float32", "--enforce-eager", "--video-store", tmp_path) as server:
        fields = settings | dict(spatio_temporal_guidance_blocks=0)
        answer = server.http.post("/v1/videos/sync", data=fields, files=dict(input_reference=as_file(picture)))
    assert_same_clip(answer.content, rank("ltx25").one(**settings, pictures=[picture]), 24)


def run_mixed(folder, settings):
    requests = [
        plain_request("ltx23", height=192, width=128, num_inference_steps=2, **FIRST_FRAME),
        plain_request("ltx23", two_stage=False),
        plain_request("ltx23", height=128, width=128, num_inference_steps=1, num_frames=1, seed=1),
    ]
    return Rank(folder, **settings).run(requests, join_at=[0, 1, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (3, dict(ulysses_degree=3, vae_patch_parallel_size=3, vae_parallel_mode="spatial_shard_height")),
        (2, dict(tensor_parallel_size=2, vae_patch_parallel_size=1)),
        (2, dict(cfg_parallel_size=2)),
        (2, dict(ring_degree=2, use_hsdp=True)),
    ],
)
def test_two_stages_give_the_same_clips_on_every_layout(size, layout, checkpoint, second_stage, world):
    settings = two_stage_settings(**second_stage("ltx23"))
    by_rank = world(size).run(run_mixed, checkpoint("ltx23"), settings | layout)
    for *outputs, expected in zip(*by_rank, run_mixed(checkpoint("ltx23"), settings), strict=True):
        (ours,) = (output for output in outputs if output is not None)
        assert_same_picture(ours, expected)
