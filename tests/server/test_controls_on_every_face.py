"""An uploaded video, and a control picture with the other controls: over HTTP, in Python and on the command line."""

import base64
import json

import diffusers
import numpy as np
import pytest
from PIL import Image

from impasto import LoRARequest, Omni, OmniDiffusionSamplingParams
from tests.support.canvases import ArrayVideo, StockVariant, sample_video
from tests.support.clips import as_video, sample_frames
from tests.support.controlnets import base_folder, controlled_stock, controlnet_folder
from tests.support.loras import random_lora, save_lora
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server, impasto, wait_until
from tests.support.stock import assert_same_clip, assert_same_picture, decode_clip, decode_picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of all its video methods

PLAIN = ("--dtype=float32", "--enforce-eager")
CLIP = dict(prompt="a cat", seed=3, num_inference_steps=4, strength=0.5, max_sequence_length=32)


@pytest.fixture(scope="module")
def footage():
    """A phone's file, which lies on its side, and the frames that a player shows of it."""
    frames = sample_video(11, (64, 96)).array
    file = as_video(frames, "mov", fps=12, prepare=lambda stream: stream.set_display_rotation(90))
    return file, np.rot90(decode_clip(file)[0], axes=(1, 2))


@pytest.fixture(scope="module")
def expected_clip(footage, stock):
    pipeline = StockVariant(stock("wan21"), "WanVideoToVideoPipeline")
    return pipeline.pixels(**CLIP, video=ArrayVideo(footage[1]), num_frames=9, width=96, height=64)


@pytest.fixture(scope="module")
def wan(checkpoint, tmp_path_factory):
    store = tmp_path_factory.mktemp("videos")
    with Server(checkpoint("wan21"), *PLAIN, "--video-store", store, "--max-working-bytes=256MiB") as server:
        yield server


def test_an_uploaded_video_gives_stocks_clip_at_its_own_size_and_rate(wan, footage, expected_clip):
    answer = wan.http.post("/v1/videos/sync", data=CLIP, files={"video_reference": ("IMG_1.MOV", footage[0])})
    assert_same_clip(answer.raise_for_status().content, expected_clip, fps=12)

    reference = {"video_url": "data:video/quicktime;base64," + base64.b64encode(footage[0]).decode()}
    job = wan.http.post("/v1/videos", data=CLIP | {"video_reference": json.dumps(reference)}).raise_for_status().json()
    assert (job["size"], job["num_frames"]) == ("96x64", 9)
    wait_until(lambda: wan.openai.videos.retrieve(job["id"]).status in ("completed", "failed"))
    assert wan.openai.videos.download_content(job["id"]).content == answer.content


@pytest.mark.parametrize("path", ["/v1/videos", "/v1/videos/sync"])
@pytest.mark.parametrize(
    ("make", "fields", "param", "cause"),
    [
        (lambda whole: whole[: len(whole) // 2], {}, "video_reference", "truncated"),
        (lambda _: as_file(sample_picture()), {}, "video_reference", "is not a video"),
        (lambda whole: whole.ljust(64 * 2**20 + 1, b"\0"), {}, None, "64 MB|--max-working-bytes"),
        (lambda _: as_video(sample_frames(1, (3840, 2160)), "avi", "mjpeg", "yuvj420p"), {}, None, "max-working-bytes"),
        (lambda whole: whole, {"num_frames": 13}, "num_frames", "the input video has 11"),
        (lambda whole: whole, {"strength": 0.01}, "strength", "leaves none"),
    ],
    ids=["cut", "a picture", "too many bytes", "too much to decode", "too short", "no step"],
)
def test_a_video_that_cannot_serve_is_refused_at_once(path, make, fields, param, cause, wan, footage):
    answer = wan.http.post(path, data=CLIP | fields, files={"video_reference": make(footage[0])})
    assert answer.status_code == 400
    error = answer.json()["error"]
    assert any(words in error["message"] for words in cause.split("|")), error
    assert param in (None, error["param"])


@pytest.mark.slow
def test_python_and_the_command_start_from_a_video(checkpoint, footage, expected_clip, tmp_path):
    (source := tmp_path / "in.mov").write_bytes(footage[0])
    settings = {name: value for name, value in CLIP.items() if name != "prompt"}
    with Omni(checkpoint("wan21"), dtype="float32", enforce_eager=True) as omni:
        for video in (source, footage[1]):
            prompt = {"prompt": "a cat", "multi_modal_data": {"video": video}}
            (output,) = omni.generate(prompt, OmniDiffusionSamplingParams(**settings))
            assert_same_picture((output.images[0][0] * 255).round().astype(np.uint8), expected_clip)

    flags = ["--video", source, "--strength=0.5", "--steps=4", "--seed=3", '--extra-params={"max_sequence_length":32}']
    done = impasto("generate", checkpoint("wan21"), "a cat", *flags, *PLAIN, "-o", tmp_path / "out.mp4")
    assert done.returncode == 0, done.stderr
    assert_same_clip((tmp_path / "out.mp4").read_bytes(), expected_clip, fps=12)


EDGES = sample_picture(3, (100, 70))
STEERED = dict(seed=2, width=112, height=80, num_inference_steps=4, controlnet_conditioning_scale=0.7)
SCALES = {"ink": 0.8, "fog": 0.5}


@pytest.fixture(scope="module")
def steered(run_folder, tmp_path_factory):
    """A folder of two adapters, and stock's picture with both, a control picture and another sampler."""
    shelf = tmp_path_factory.mktemp("adapters")
    stock = controlled_stock("qwen", run_folder)
    pipe = stock.pipe
    for seed, name in enumerate(SCALES):
        save_lora(random_lora(pipe, seed=seed), shelf / f"{name}.safetensors")
    for name in SCALES:
        pipe.load_lora_weights(shelf, weight_name=f"{name}.safetensors", adapter_name=name)
    pipe.set_adapters(list(SCALES), list(SCALES.values()))
    flow = dict(use_flow_sigmas=True, prediction_type="flow_prediction")
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, **flow)
    return shelf, stock.pixels("a cat", **STEERED, control_image=EDGES)


def test_the_controls_combine_on_the_picture_routes(steered, run_folder):
    shelf, expected = steered
    flags = ["--controlnet", controlnet_folder("qwen", run_folder), "--lora-dir", shelf, *PLAIN]
    body = STEERED | dict(
        control_image="data:image/png;base64," + base64.b64encode(as_file(EDGES)).decode(),
        sample_solver="unipc",
        lora=[{"name": name, "scale": scale} for name, scale in SCALES.items()],
    )
    with Server(base_folder("qwen", run_folder), *flags) as server:
        drawn = server.openai.images.generate(prompt="a cat", extra_body=body)
        assert_same_picture(decode_picture(drawn.data[0].b64_json), expected)
        chat = server.http.post(
            "/v1/chat/completions", json=body | {"messages": [{"role": "user", "content": "a cat"}]}
        )
        (part,) = chat.raise_for_status().json()["choices"][0]["message"]["content"]
        assert_same_picture(decode_picture(part["image_url"]["url"]), expected)

        cut = server.generate(**body | dict(prompt="a cat", control_image=body["control_image"][:200]))
        assert (cut.status_code, cut.json()["error"]["param"]) == (400, "control_image")
        schema = server.http.get("/openapi.json").json()["paths"]["/v1/images/generations"]["post"]["requestBody"]
        assert "control_image" in schema["content"]["application/json"]["schema"]["properties"]


@pytest.mark.slow
def test_the_controls_combine_in_python_and_on_the_command_line(steered, run_folder, tmp_path):
    shelf, expected = steered
    model = base_folder("qwen", run_folder)
    controlnet = controlnet_folder("qwen", run_folder)
    paths = {name: shelf / f"{name}.safetensors" for name in SCALES}
    adapters = [LoRARequest(name, number, path) for number, (name, path) in enumerate(paths.items(), 1)]
    params = OmniDiffusionSamplingParams(
        **STEERED, sample_solver="unipc", lora_request=adapters, lora_scale=list(SCALES.values())
    )
    with Omni(model, controlnet=controlnet, dtype="float32", enforce_eager=True) as omni:
        (output,) = omni.generate({"prompt": "a cat", "multi_modal_data": {"control_image": EDGES}}, params)
    assert_same_picture(np.asarray(output.images[0]), expected)

    EDGES.save(edges := tmp_path / "edges.png")
    flags = ["--controlnet", controlnet, "--control-image", edges, "--control-scale=0.7", "--sampler=unipc"]
    flags += [f"--lora={paths[name]}:{scale}" for name, scale in SCALES.items()]
    flags += ["--size=112x80", "--steps=4", "--seed=2", *PLAIN]
    done = impasto("generate", model, "a cat", *flags, "-o", tmp_path / "out.png")
    assert done.returncode == 0, done.stderr
    assert_same_picture(np.asarray(Image.open(tmp_path / "out.png")), expected)
