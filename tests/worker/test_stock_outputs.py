"""Nothing that a stock pipeline returns is lost: its safety checker's verdict, its sound, or any other field."""

import dataclasses
import inspect
import pickle
import re
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import Cosmos3OmniPipelineOutput
from diffusers.pipelines.deepfloyd_if import IFPipelineOutput
from diffusers.pipelines.ernie_image.pipeline_output import ErnieImagePipelineOutput
from diffusers.pipelines.kandinsky6.pipeline_output import Kandinsky6TI2VAPipelineOutput
from diffusers.pipelines.marigold import MarigoldDepthOutput

from impasto.api.outputs import build_output
from impasto.catalog.pipeline import ClipPipelineSettings, PipelineSettings
from impasto.errors import ContentFilteredError, RequestError
from impasto.media.videos import encode_video
from impasto.messages import Job
from impasto.request import Noise, Request, Result
from impasto.worker.pipeline_outputs import PIXELS, SOUNDS, OutputReader, raise_when_blocked
from impasto.worker.signature import describe
from tests.support import tiny_pipelines
from tests.support.requests import sample_picture
from tests.support.stock import Stock, assert_same_picture, decode_sound
from tests.support.stock_variants import as_pipeline, stock_engine

PICTURE = Job("picture", PipelineSettings(prompt=""), Noise(0), 0)
CLIP = Job("clip", ClipPipelineSettings(prompt=""), Noise(0), 0)
GREY = np.full((1, 8, 8, 3), 0.5, np.float32)


def having(**configs):
    return SimpleNamespace(**{name: SimpleNamespace(config=SimpleNamespace(**each)) for name, each in configs.items()})


def test_a_blanked_picture_is_an_error_and_is_not_tried_again(tmp_path):
    diffusers.StableDiffusionPipeline(**tiny_pipelines.stable_diffusion(threshold=-2)).save_pretrained(tmp_path)
    settings = dict(num_inference_steps=2)
    assert not Stock(tmp_path).pixels("a cat", 0, **settings).any()
    steps = []
    with stock_engine(tmp_path) as engine:
        ticket = engine.submit(Request("a cat", settings), lambda done, _: steps.append(done))
        with pytest.raises(ContentFilteredError, match=r"withheld the output \(nsfw_content_detected\)"):
            ticket.result()
    assert steps.count(2) == 1


def test_a_picture_that_the_checker_passes_is_returned():
    pipeline = diffusers.StableDiffusionPipeline(**tiny_pipelines.stable_diffusion(threshold=2))
    result = pipeline("a cat", num_inference_steps=1, output_type="np")
    assert result.nsfw_content_detected == [False]
    output = OutputReader(pipeline).read(result, PICTURE)
    assert (output.data.any(), output.extras) == (True, {})


@pytest.mark.parametrize("verdict", ["nsfw_detected", "watermark_detected"])
def test_either_of_two_verdicts_withholds_it(verdict):
    verdicts = dict(nsfw_detected=[False], watermark_detected=[False]) | {verdict: [True]}
    with pytest.raises(ContentFilteredError, match=verdict):
        OutputReader(None).read(IFPipelineOutput(images=GREY, **verdicts), PICTURE)


def test_a_guardrail_that_blocks_is_the_same_error():
    """As Cosmos's answers: False for a prompt, and None in place of a clip."""
    checker = SimpleNamespace(check_text_safety="kind".__eq__, check_video_safety=lambda clip: clip or None)
    raise_when_blocked(SimpleNamespace(safety_checker=checker))
    assert (checker.check_text_safety("kind"), checker.check_video_safety([1])) == (True, [1])
    with pytest.raises(ContentFilteredError, match="blocked the prompt") as blocked:
        checker.check_text_safety("unkind")
    assert pickle.loads(pickle.dumps(blocked.value)).param == "prompt"
    with pytest.raises(ContentFilteredError, match="blocked the output"):
        checker.check_video_safety([])


def test_the_sound_reaches_the_mp4_at_the_vocoders_rate(checkpoint, tmp_path):
    folder = as_pipeline("LTX2ImageToVideoPipeline", checkpoint("ltx2"), tmp_path / "model")
    settings = dict(width=64, height=64, num_frames=9, num_inference_steps=2, max_sequence_length=128)
    settings |= dict(stg_scale=0.0, audio_stg_scale=0.0)
    with stock_engine(folder, diffusion_load_format="diffusers") as engine:
        (output,) = engine.submit(Request("a cat", settings, seed=1, pictures=[sample_picture()])).result().outputs
    stock = Stock(folder).call("a cat", 1, "np", [sample_picture()], **settings)
    assert_same_picture(output.data, (stock.frames[0] * 255).round())
    np.testing.assert_allclose(output.sound.samples, stock.audio[0], atol=1e-4)
    samples, codec = decode_sound(encode_video(output.data, output.fps, output.sound))
    assert (codec, output.fps, len(samples)) == (("aac", 24000), 24, 2)
    assert samples.shape[1] / 24000 == pytest.approx(9 / 24, abs=0.1)


def test_a_clip_and_a_sound_with_no_batch_around_them_stay_whole():
    result = Cosmos3OmniPipelineOutput(video=GREY.repeat(5, 0), sound=torch.zeros(2, 100))
    output = OutputReader(having(sound_tokenizer=dict(sampling_rate=48000))).read(result, CLIP)
    assert (output.data.shape, output.sound.samples.shape, output.sound.rate) == ((5, 8, 8, 3), (2, 100), 48000)


def test_a_sound_with_no_channels_is_mono_and_needs_a_rate():
    result = Kandinsky6TI2VAPipelineOutput(frames=GREY[None], audio=np.zeros((1, 100)))
    sound = OutputReader(having(vocoder={}, audio_vae=dict(sample_rate=44100))).read(result, CLIP).sound
    assert (sound.samples.shape, sound.rate) == ((1, 100), 44100)
    with pytest.raises(RequestError, match="returns audio, but none of its components states a sampling rate"):
        OutputReader(having()).read(result, CLIP)


def test_a_rewritten_prompt_is_kept():
    result = ErnieImagePipelineOutput(images=GREY, revised_prompts=["a fine cat"])
    assert OutputReader(None).read(result, PICTURE).revised_prompt == "a fine cat"


def test_any_other_field_is_named_once_and_reaches_python(caplog):
    result = MarigoldDepthOutput(prediction=GREY[..., :1], uncertainty=torch.ones(2, dtype=torch.bfloat16), latent=None)
    reader = OutputReader(None)
    outputs = [reader.read(result, PICTURE) for _ in range(2)]
    assert caplog.text.count("also returns 'uncertainty'") == 1
    answer = build_output("id", "", Result(outputs, 0, {}, 0), "pil")
    assert answer.images[0].getpixel((0, 0)) == (128, 128, 128)
    assert [each.tolist() for each in answer.custom_output["uncertainty"]] == [[1, 1], [1, 1]]


def test_what_makes_no_pixels_is_refused_by_name():
    with pytest.raises(SystemExit, match="neither pictures nor video"):
        describe("AceStepPipeline")
    with pytest.raises(RequestError, match="returns image_embeds, and neither"):
        OutputReader(None).read(dict(image_embeds=torch.zeros(1, 4)), PICTURE)


@pytest.mark.slow
def test_every_field_of_the_installed_pipelines_that_has_pixels_is_known():
    found = set()
    for name in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        try:
            describe(name)
        except SystemExit:  # it cannot be served
            continue
        call = inspect.unwrap(getattr(diffusers, name).__call__)
        kinds = [call.__globals__.get(kind) for kind in re.findall(r"(\w+Output)\(", inspect.getsource(call))]
        for kind in filter(dataclasses.is_dataclass, kinds):
            names = {field.name for field in dataclasses.fields(kind)}
            found |= names if names & {*PIXELS} else set()
    verdicts = {"nsfw_content_detected", "nsfw_detected", "watermark_detected"}
    extras = {"action", "c2w", "depth", "keyframe_positions", "keyframes", "latent", "text", "uncertainty"}
    assert found == {*PIXELS, *SOUNDS, *verdicts, "revised_prompts", *extras}
