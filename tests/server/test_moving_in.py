"""What vLLM-Omni's example scripts and its benchmark send, with smaller sizes, to servers started as its scripts do."""

import base64
import io
import json

import av
import numpy as np
import pytest
import torch

import impasto
from impasto import Omni, OmniDiffusionSamplingParams
from tests.support.loras import random_lora, save_lora, stock_with
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_picture, decode_picture, levels_apart

FLAGS = ["--omni", "--dtype=float32", "--enforce-eager"]
PICTURE = sample_picture(size=(96, 64))
DATA_URL = f"data:image/png;base64,{base64.b64encode(as_file(PICTURE)).decode()}"
SMALL = dict(height=64, width=64, num_inference_steps=2)
# The keywords that the offline scripts always give to `Omni`.
SCRIPT_KEYWORDS = dict(
    **dict.fromkeys(("enable_layerwise_offload", "vae_use_slicing", "vae_use_tiling", "enable_cpu_offload"), False),
    **dict.fromkeys(("enable_expert_parallel", "enable_diffusion_pipeline_profiler", "log_stats"), False),
    **dict.fromkeys(("cache_backend", "cache_config", "profiler_config", "model_class_name"), None),
    **dict.fromkeys(("ulysses_degree", "ring_degree", "cfg_parallel_size", "vae_patch_parallel_size"), 1),
    dtype="float32",
    enforce_eager=True,
)


def generator(seed):
    return torch.Generator(device=impasto.current_omni_platform.device_type).manual_seed(seed)


def chat_picture(server, content, **settings):
    body = {"model": "default", "messages": [{"role": "user", "content": content}], "extra_body": settings}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    (part,) = response.json()["choices"][0]["message"]["content"]
    assert part["stage_durations"]["denoise"] > 0
    return decode_picture(part["image_url"]["url"])


def first_picture(response):
    assert response.status_code == 200, response.text
    return decode_picture(response.json()["data"][0]["b64_json"])


def as_opencv_writes(pictures):
    """An MP4 in MPEG-4 Part 2, which the benchmark sends where there is no ffmpeg command."""
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=16)
        stream.width, stream.height = pictures[0].size
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return buffer.getvalue()


def clip_of(server, files=None, **fields):
    """The frames of a job, which is polled, fetched and deleted."""
    parts = {name: (None, str(value)) for name, value in fields.items()} | (files or {})
    created = server.http.post("/v1/videos", files=parts, headers={"Accept": "application/json"})
    assert created.status_code == 200, created.text
    path = f"/v1/videos/{created.json()['id']}"
    wait_until(lambda: server.http.get(path).json()["status"] not in ("queued", "in_progress"))
    content = server.http.get(f"{path}/content")
    assert content.status_code == 200, content.text
    assert server.http.delete(path).json()["deleted"]
    with av.open(io.BytesIO(content.content)) as clip:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])


def test_the_edit_clients_and_the_benchmark_get_stocks_picture(checkpoint, stock):
    defaults = json.dumps({"input_resolution": 64})
    expected = stock("qwen-edit-2509").pixels("blue", 0, pictures=[PICTURE], input_resolution=64, **SMALL)
    content = [{"type": "text", "text": "blue"}, {"type": "image_url", "image_url": {"url": DATA_URL}}]
    form = dict(model="default", prompt="blue", size="64x64", response_format="b64_json", bot_task="think")
    with Server(checkpoint("qwen-edit-2509"), *FLAGS, "--model-card=none", "--default-sampling-params", defaults) as up:
        for scale in (7.5, 1):  # the Python client's, and the curl script's
            assert_same_picture(chat_picture(up, content, **SMALL, guidance_scale=scale, seed=0), expected)
        files = {"image": ("in.png", as_file(PICTURE), "image/png")}
        edit = up.http.post("/v1/images/edits", data=dict(form, num_inference_steps=2, seed=0), files=files)
        assert_same_picture(first_picture(edit), expected)


def test_a_model_that_only_draws_starts_from_the_last_turns_picture(server):
    settings = dict(SMALL, seed=0, strength=0.5)
    content = [{"type": "text", "text": "blue"}, {"type": "image_url", "image_url": {"url": DATA_URL}}]
    edit = server.http.post("/v1/images/edits", json=dict(settings, prompt="blue", image=DATA_URL))
    assert_same_picture(chat_picture(server, content, **settings), first_picture(edit))
    assert edit.json()["usage"]["input_tokens_details"]["image_tokens"] == 16


@pytest.fixture(scope="module")
def adapter(stock, tmp_path_factory):
    weights = random_lora(stock("qwen-image").pipe)
    return save_lora(weights, tmp_path_factory.mktemp("loras") / "style.safetensors")


@pytest.mark.slow
def test_the_text_to_image_clients_name_an_adapter_by_its_whole_path(adapter, checkpoint):
    expected = stock_with(checkpoint("qwen-image"), dict(SMALL, prompt="a cake", seed=42), (adapter, 0.5, {}))
    lora = dict(local_path=str(adapter), name="my_lora", scale=0.5, int_id=7)
    with Server(checkpoint("qwen-image"), *FLAGS, "--lora-dir", adapter.parent) as up:
        assert_same_picture(chat_picture(up, "a cake", **SMALL, seed=42, lora=lora), expected)
        fields = dict(response_format="b64_json", n=1, size="64x64", num_inference_steps=2, return_stage_metrics=True)
        assert_same_picture(first_picture(up.generate(prompt="a cake", seed=42, lora=lora, **fields)), expected)


@pytest.mark.slow
def test_the_text_to_video_script_and_the_benchmarks_video_tasks(checkpoint):
    fields = dict(prompt="two cats", fps=16, num_inference_steps=2, seed=42)
    scales = dict(guidance_scale=4.0, guidance_scale_2=4.0, boundary_ratio=0.875, flow_shift=5.0)
    with Server(checkpoint("wan22"), *FLAGS, "--boundary-ratio", "0.875", "--flow-shift", "5.0") as up:
        assert clip_of(up, **fields, **scales, seconds=2, size="48x32", negative_prompt="过曝").shape == (33, 32, 48, 3)
        assert len(clip_of(up, **fields, width=48, height=32, num_frames=1)) == 1  # the benchmark's warm-up
        files = {"input_reference": ("in.mp4", as_opencv_writes([PICTURE] * 9), "video/mp4")}
        plain, from_video = (clip_of(up, each, **fields, width=96, height=64, num_frames=9) for each in (None, files))
    assert from_video.shape == plain.shape == (9, 64, 96, 3)
    assert levels_apart(plain, from_video) > 5


@pytest.mark.slow
def test_the_image_to_video_script_chooses_a_solver(checkpoint):
    fields = dict(prompt="a bear", size="96x64", num_frames=9, fps=16, num_inference_steps=4, seed=42)
    fields |= dict(guidance_scale=1.0, guidance_scale_2=1.0, boundary_ratio=0.875, flow_shift=12.0)
    files = {"input_reference": ("bear.png", as_file(PICTURE), "image/png")}
    with Server(checkpoint("wan22-i2v"), *FLAGS) as up:
        unipc, euler = (
            clip_of(up, files, **fields, extra_params=json.dumps({"sample_solver": name}))
            for name in ("unipc", "euler")
        )
    assert unipc.shape == (9, 64, 96, 3)
    assert levels_apart(unipc, euler) > 1


@pytest.mark.parametrize("with_adapter", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_offline_text_to_image_script(with_adapter, adapter, checkpoint, stock):
    folder = checkpoint("qwen-image")
    keywords = dict(mode="text-to-image", ulysses_mode="strict", init_timeout=600, stage_init_timeout=600)
    scales = dict(true_cfg_scale=4.0, guidance_scale=4.0, guidance_scale_2=1.0)
    params = OmniDiffusionSamplingParams(
        **SMALL, **scales, seed=142, generator=generator(142), num_outputs_per_prompt=1
    )
    request = dict(SMALL, prompt="coffee", seed=142, true_cfg_scale=4.0, negative_prompt=" ")
    if with_adapter:
        keywords |= dict(lora_path=str(adapter), lora_backend="peft")
        params.lora_request = impasto.LoRARequest(adapter.stem, impasto.stable_lora_int_id(str(adapter)), str(adapter))
    with Omni(model=str(folder), **SCRIPT_KEYWORDS, **keywords) as omni:
        declared = impasto.get_extra_body_params(impasto.get_model_class_name(omni))
        extras = dict(cfg_scale=4.0, timestep_shift=1.0, cfg_schedule="constant", use_norm=False, negative_prompt=" ")
        impasto.apply_declared_extra_args(params, declared, extras)
        prompt = {"prompt": "coffee", "negative_prompt": " ", "modalities": ["image"]}
        (output,) = omni.generate(prompt, sampling_params_list=[params])
    expected = (
        stock_with(folder, request, (adapter, 1.0, {})) if with_adapter else stock("qwen-image").pixels(**request)
    )
    assert_same_picture(output.images[0], expected)


@pytest.mark.slow
def test_the_offline_video_scripts(checkpoint):
    folder = str(checkpoint("wan22-i2v"))
    name = impasto.resolve_model_class_name(folder)
    assert impasto.get_video_generation_defaults(name, None) is None
    assert not impasto.should_preserve_reference_image_size(name, model=folder)
    keywords = dict(use_hsdp=False, hsdp_shard_size=1, hsdp_replicate_size=1, pipeline_parallel_size=1)
    keywords |= dict(enable_distributed_layerwise_offload=False, dlo_use_allgather=True, dlo_resident_layers=0)
    size = dict(height=64, width=96, num_frames=9)
    plain = {"prompt": "a bear", "negative_prompt": "", "modalities": ["video"], "multi_modal_data": {"image": PICTURE}}
    settings = dict(size, guidance_scale=5.0, num_inference_steps=3, boundary_ratio=0.875)
    extras = {"sample_solver": "unipc", "flow_shift": 5.0}
    params = OmniDiffusionSamplingParams(**settings, generator=generator(42), frame_rate=16.0, extra_args=extras)
    with Omni(model=folder, **SCRIPT_KEYWORDS, **keywords, boundary_ratio=0.875, flow_shift=5.0) as omni:
        prompt = impasto.build_image_to_video_prompt(model_class_name=name, prompt=plain, **size)
        (output,) = omni.generate(prompt, params)
        (without_extras,) = omni.generate(prompt, seed=42, **settings)
    assert (output.final_output_type, output.images[0].shape) == ("video", (1, 9, 64, 96, 3))
    np.testing.assert_allclose(output.images[0], without_extras.images[0], atol=1.5 / 255)
