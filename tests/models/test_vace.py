"""Wan VACE's inputs against its stock pipeline, which is given whole clips and masks as its example makes them."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from impasto import build_image_to_video_prompt
from impasto.api.params import build_request
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from impasto.families.wan.vace_settings import VaceSettings
from tests.support.loras import assert_applied_both_ways, kohya_lora, random_lora, save_lora, stock_with
from tests.support.rank import Rank
from tests.support.requests import sample_picture
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture, levels_apart

FAMILY = "wan-vace"
SIZE = (80, 48)
CLIP = dict(prompt="a cat", seed=3, width=80, height=48, num_frames=9, num_inference_steps=2, max_sequence_length=16)
VIDEO = [sample_picture(10 + frame, SIZE) for frame in range(9)]
MASKS = [sample_picture(20 + frame, (50, 31), "LA").getchannel(0) for frame in range(9)]  # soft, and of another size
FIRST, LAST, TALL, WIDE = map(sample_picture, range(4), [SIZE, (101, 67), (45, 150), (211, 90)])
GREY = Image.new("RGB", SIZE, (128, 128, 128))
KEPT, FREE = Image.new("L", SIZE, 0), Image.new("L", SIZE, 255)

# By name: what we are asked, and what the stock pipeline is.
CASES = {
    "text": ({}, {}),
    "references": (dict(reference_images=[TALL, WIDE]), dict(pictures=[TALL, WIDE])),
    "video": (dict(video=VIDEO, conditioning_scale=0.6), dict(video=VIDEO, conditioning_scale=0.6)),
    "one mask": (dict(video=VIDEO, mask=MASKS[0]), dict(video=VIDEO, mask=MASKS[:1] * 9)),
    "all together": (
        dict(video=VIDEO, mask=MASKS, image=WIDE, vace_context_scale=[1.5, 0.2]),
        dict(video=VIDEO, mask=MASKS, pictures=[WIDE], conditioning_scale=[1.5, 0.2]),
    ),
    "first": (dict(image=FIRST, frame_indices="0"), dict(video=[FIRST, *[GREY] * 8], mask=[KEPT, *[FREE] * 8])),
    "last": (
        dict(last_image=LAST, reference_images=[TALL]),
        dict(video=[*[GREY] * 8, LAST], mask=[*[FREE] * 8, KEPT], pictures=[TALL]),
    ),
    "first and last": (
        dict(image=FIRST, last_image=LAST, reference_image=TALL),
        dict(video=[FIRST, *[GREY] * 7, LAST], mask=[KEPT, *[FREE] * 7, KEPT], pictures=[TALL]),
    ),
    "a keyframe in a video": (
        dict(video=VIDEO, image=[TALL, FIRST], frame_indices=[4]),
        dict(video=[*VIDEO[:4], FIRST, *VIDEO[5:]], mask=[*[FREE] * 4, KEPT, *[FREE] * 4], pictures=[TALL]),
    ),
}


class PythonRank(Rank):
    """A rank whose requests are read as `Omni.generate` reads them."""

    def job(self, name, prompt, seed, decode=True, **options):
        options |= dict(seed=seed, output_type="np" if decode else "latent")
        request = build_request(prompt, options, self.model.family.settings)
        return Intake(self.model, self.config).jobs(name, request)[0]


@pytest.fixture(scope="module")
def ranks(checkpoint):
    return cache(lambda family: PythonRank(checkpoint(family)))


@pytest.fixture(scope="module")
def rank(ranks):
    return ranks(FAMILY)


@pytest.mark.parametrize("case", slow_except(CASES, "text", "all together", "first and last"))
def test_each_kind_of_input_gives_the_stock_clip(case, rank, stock):
    ours, theirs = CASES[case]
    clip = rank.one(**CLIP | ours)
    assert_same_picture(clip, stock(FAMILY).pixels(**CLIP | theirs))
    assert not ours or levels_apart(clip, rank.one(**CLIP)) > 5


@pytest.mark.slow
def test_two_transformers_give_the_stock_latents_with_the_references_frames(ranks, stock):
    ours, theirs = CASES["all together"]
    clip = CLIP | dict(num_inference_steps=4, guidance_scale_2=2.0)
    expected = stock("wan22-vace").latents(**clip | theirs)
    assert expected.shape[2] == 4
    np.testing.assert_allclose(ranks("wan22-vace").one(**clip | ours, decode=False), expected, atol=2e-4, rtol=0)


def all_at_once(folder, layout):
    return PythonRank(folder, **layout).run([CLIP | CASES[name][0] for name in ("all together", "text", "last")])


@pytest.mark.parametrize("layout", [slow(dict(ulysses_degree=3, vae_patch_parallel_size=3)), slow({})], ids=str)
def test_rows_with_other_inputs_and_scales_share_a_step(layout, checkpoint, world, stock):
    folder = checkpoint(FAMILY)
    clips = world(3).run(all_at_once, folder, layout)[0] if layout else all_at_once(folder, layout)
    for clip, name in zip(clips, ("all together", "text", "last"), strict=True):
        assert_same_picture(clip, stock(FAMILY).pixels(**CLIP | CASES[name][1]))


@pytest.mark.slow
def test_vllm_omnis_helper_makes_an_image_the_first_frame_or_the_one_to_paint_in(rank, stock):
    def built(**media):
        prompt = dict(prompt="a cat", multi_modal_data=media)
        return rank.one(**CLIP | dict(prompt=build_image_to_video_prompt("WanVACEPipeline", prompt, 48, 80, 9)))

    assert_same_picture(built(image=FIRST), stock(FAMILY).pixels(**CLIP | CASES["first"][1]))
    assert_same_picture(built(reference_images=[TALL, WIDE]), rank.one(**CLIP | CASES["references"][0]))
    mask = MASKS[0].resize(SIZE)
    greyed = np.where(np.asarray(mask)[..., None] > 128, 128, FIRST).astype(np.uint8)
    assert_same_picture(
        built(image=FIRST, mask=mask), stock(FAMILY).pixels(**CLIP, video=[greyed] * 9, mask=[mask] * 9)
    )


def test_the_blank_clip_is_encoded_once_for_all_requests_of_its_size(rank):
    vae = rank.family.encoder.vae
    rank.family.encoder.cached.clear()
    with patch.object(vae, "encode", wraps=vae.encode) as encode:
        for inputs in ({}, dict(prompt="a dog"), dict(video=VIDEO)):
            rank.state(**CLIP | inputs)
    assert encode.call_count == 2


def test_the_video_gives_the_size_and_the_length_before_any_picture_does(rank):
    def resolved(**inputs):
        job = rank.job("only", "a cat", 0, **inputs)
        return job.settings.size, job.settings.num_frames

    assert resolved() == ("832x480", 81)
    assert resolved(image=TALL, video=VIDEO[:8]) == ("80x48", 5)
    assert resolved(image=TALL) == ("352x1152", 81)
    assert resolved(image=[TALL, FIRST], frame_indices=[0]) == ("816x496", 81)


def test_the_front_counts_the_tokens_that_the_worker_runs(rank):
    request = CLIP | CASES["first and last"][0]
    assert rank.family.denoiser.next_step(rank.state(**request)) == (2, 2 * 4 * 3 * 5)
    assert rank.job("only", **request).estimate.tokens == 2 * 4 * 3 * 5


def test_what_the_stock_pipeline_took_as_a_fall_back_is_still_taken():
    asked = dict(video_length=5, target_fps=8, conditioning_scale="-0.5", max_sequence_length=2048)
    settings = VaceSettings(prompt="", **asked)
    assert (settings.num_frames, settings.fps, settings.conditioning_scale) == (5, 8, (-0.5,))


@pytest.mark.parametrize(
    ("asked", "param", "message"),
    [
        (dict(conditioning_scale=[1, 1, 1]), "conditioning_scale", "each of the 2 VACE layers"),
        (dict(conditioning_scale=[]), "conditioning_scale", "each of the 2 VACE layers"),
        (dict(conditioning_scale="nan"), "conditioning_scale", "finite"),
        (dict(mask=MASKS[0], image=FIRST), "mask", "needs an input video"),
        (dict(mask=MASKS), "mask_video", "needs an input video"),
        (dict(video=VIDEO, mask=MASKS[:5]), "mask_video", "its mask only 5"),
        (dict(video=VIDEO, mask=MASKS[0], mask_video=MASKS), "mask_video", "not both"),
        (dict(video=VIDEO[:5]), "num_frames", "the input video has 5"),
        (dict(video=VIDEO, strength=0.5), "strength", "strength"),
        (dict(frame_indices=[0]), "frame_indices", "needs an input image"),
        (dict(image=FIRST, frame_indices=[9]), "frame_indices", "0 to 8"),
        (dict(image=[FIRST, LAST], frame_indices="8,-1"), "frame_indices", "twice"),
        (dict(image=[FIRST, WIDE], last_image=LAST), "last_image", "at most one first image"),
        (dict(guidance_scale_2=2.0), "guidance_scale_2", "two transformers"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(asked, param, message, rank):
    with pytest.raises(RequestError, match=message) as caught:
        rank.job("only", **CLIP | asked)
    assert caught.value.param == param


def test_a_model_that_starts_from_its_video_refuses_a_mask_for_each_frame(ranks):
    with pytest.raises(RequestError, match="cannot use a mask for each frame"):
        ranks("wan21").job("only", **CLIP, video=VIDEO, mask=MASKS)


@pytest.mark.slow
@pytest.mark.parametrize("names", ["diffusers", "original"])
def test_an_adapter_reaches_the_control_blocks(names, checkpoint, stock, tmp_path):
    folder = checkpoint(FAMILY)
    request = CLIP | dict(pictures=[TALL])
    if names == "diffusers":
        path = theirs = save_lora(random_lora(stock(FAMILY).pipe), tmp_path / "ours/a.safetensors")
    else:  # which diffusers' own converter does not know for these blocks
        layers = {"0.before_proj": "0.proj_in", "1.after_proj": "1.proj_out", "1.self_attn.v": "1.attn1.to_v"}
        weights = kohya_lora({f"diffusion_model.vace_blocks.{name}": (64, 64) for name in layers})
        path = save_lora(weights, tmp_path / "ours/a.safetensors")
        plain = {}
        for original, own in layers.items():
            down, up, alpha = (
                weights[f"diffusion_model.vace_blocks.{original}.{part}"]
                for part in ("lora_down.weight", "lora_up.weight", "alpha")
            )
            plain[f"transformer.vace_blocks.{own}.lora_A.weight"] = down
            plain[f"transformer.vace_blocks.{own}.lora_B.weight"] = up * alpha / len(down)
        theirs = save_lora(plain, tmp_path / "theirs/a.safetensors")
    assert_applied_both_ways(folder, request, path, 0.7, stock_with(folder, request, (theirs, 0.7, {})))
