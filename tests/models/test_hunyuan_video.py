"""What HunyuanVideo 1.5 has beyond the shared tests: its guider, sizes, quotations, files and frame-by-frame VAE."""

import json
import re
import shutil
from functools import cache
from itertools import product

import diffusers
import httpx
import numpy as np
import pytest
import torch
from diffusers.pipelines.hunyuan_video1_5.image_processor import HunyuanVideo15ImageProcessor
from diffusers.pipelines.hunyuan_video1_5.pipeline_hunyuan_video1_5 import extract_glyph_texts
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.errors import CheckpointError, RequestError
from impasto.families.hunyuan_video.settings import nearest_bucket, quoted_text
from impasto.models.canvas import clip_pixels
from impasto.request import Request
from tests.accel.test_compiler import run_compiled
from tests.support.canvases import sample_video
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import LONG_PROMPT, as_file, mixed_requests, plain_request, sample_picture
from tests.support.selection import slow
from tests.support.server import Server
from tests.support.stock import Stock, assert_same_clip, assert_same_picture, levels_apart
from tests.support.world import World
from tests.weights.test_single_files import assert_same_as_folder, original_of, renamed, saved, weights_of

HUB = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-"
SIGN = 'a sign that says "open", "open" and “营业”'


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


def small(family="hvideo", **changes):
    request = plain_request(family, height=32, width=48, num_frames=5, num_inference_steps=3) | changes
    return {name: value for name, value in request.items() if value is not None}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_guider(checkpoint, folder, **changes):
    shutil.copytree(checkpoint("hvideo"), folder)
    edit(folder / "guider/guider_config.json", **changes)
    return folder


def resolved(folder, pictures=(), engine=None, **settings):
    config = build_config(model=folder, diffusion_load_format="dummy", **engine or {})
    (job,) = Intake(open_model(config), config).jobs("id", Request("a cat", settings, pictures=pictures))
    return job.settings


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("hvideo", dict(prompt=SIGN)),
        ("hvideo", dict(guidance_scale=None)),
        slow("hvideo", dict(guidance_rescale=0.7)),
        slow("hvideo", dict(prompt="")),
        slow("hvideo", dict(negative_prompt=None)),
        slow("hvideo", dict(height=50, width=70, num_frames=12)),
        slow("hvideo", dict(height=None, width=None)),
        slow("hvideo", dict(sigmas=[1.0, 0.7, 0.2])),
        slow("hvideo", dict(prompt=f'{LONG_PROMPT * 30} "{LONG_PROMPT * 5}"', is_padded=True)),
        slow("hvideo-i2v", dict(prompt=SIGN, height=None, width=None, is_padded=True)),
        slow("hvideo-i2v", dict(pictures=[sample_picture(3, (41, 99))], height=None, width=None)),
        slow("hvideo-meanflow", dict(num_inference_steps=66, num_frames=1)),  # past one table of modulations
        slow("hvideo-meanflow", dict(guidance_scale=2.0)),
        slow("hvideo-modular", dict(pictures=None, guidance_scale=None)),
    ],
)
def test_each_setting_changes_the_clip_as_in_stock(family, settings, rank, stock):
    request = small(family, **settings)
    ours = rank(family).one(**{name: value for name, value in request.items() if name != "is_padded"})
    assert_same_picture(ours, stock(family).pixels(**request))
    assert not np.array_equal(ours, rank(family).one(**small(family)))


@pytest.mark.parametrize(
    "guider",
    [
        dict(guidance_scale=2.0, use_original_formulation=True, guidance_rescale=0.5, stop=0.7),
        slow(dict(enabled=False)),
        slow(dict(start=0.4)),
    ],
)
def test_each_key_of_the_guider_is_applied(guider, checkpoint, rank, tmp_path):
    folder = with_guider(checkpoint, tmp_path / "m", **guider)
    request = small(guidance_scale=None)
    ours = Rank(folder).one(**request)
    assert_same_picture(ours, Stock(folder).pixels(**request))
    assert levels_apart(ours, rank("hvideo").one(**request)) > 1


@pytest.mark.parametrize("guider", [dict(guidance_scale=0.5), dict(guidance_scale="high"), dict(stop=2)])
def test_a_guiders_value_that_cannot_apply_is_refused_by_name(guider, checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(guider))):
        resolved(with_guider(checkpoint, tmp_path / "m", **guider))


def test_another_guider_is_refused_by_name(checkpoint, tmp_path):
    folder = with_guider(checkpoint, tmp_path / "m")
    edit(folder / "model_index.json", guider=["diffusers", "AdaptiveProjectedGuidance"])
    with pytest.raises(CheckpointError, match="AdaptiveProjectedGuidance"):
        resolved(folder)


def test_cfg_normalize_keeps_the_norm_of_each_row_of_latents(rank):
    state = rank("hvideo").state(**small(cfg_normalize=True))
    predictions = list(torch.randn(2, 2 * 2 * 3, 32, generator=torch.Generator().manual_seed(0)))
    velocity = rank("hvideo").family.denoiser.velocity
    guided, positive = velocity(state, predictions), velocity(state, predictions[:1])
    torch.testing.assert_close(guided.norm(dim=-1), positive.norm(dim=-1))
    assert not torch.allclose(guided, positive, atol=0.1)


@pytest.mark.parametrize("prompt", ["a cat", SIGN, '""', '"a\nb" "c', '“a"b”c"', "“a“b”"])
def test_quotations_are_stocks(prompt):
    assert quoted_text(prompt) == (extract_glyph_texts(prompt) or "")


@pytest.mark.parametrize("target_size", [640, 960])
def test_buckets_are_stocks(target_size):
    stock_size = HunyuanVideo15ImageProcessor().calculate_default_height_width
    for width, height in product((64, 333, 720, 1000, 1280), repeat=2):
        assert nearest_bucket((width, height), target_size, 16) == stock_size(height, width, target_size)[::-1]


@pytest.mark.parametrize(
    ("settings", "size"), [(dict(width=160), "160x80"), (dict(height=16, width=16), "16x16"), ({}, "96x48")]
)
def test_a_picture_gives_the_sides_that_are_left_open(settings, size, checkpoint):
    picture = sample_picture(size=(200, 100))
    assert resolved(checkpoint("hvideo-i2v"), [picture], **settings).size == size


def test_a_picture_of_another_shape_is_never_enlarged_whole(checkpoint):
    settings = resolved(checkpoint("hvideo-i2v"), [sample_picture(size=(400, 20))], width=16, height=16000)
    assert settings.inputs.references[0].image.size == (16, 16000)  # whole, it would take 20 GB


@pytest.mark.parametrize(
    ("family", "settings", "param"),
    [
        ("hvideo-meanflow", dict(sample_solver="heun"), "sample_solver"),
        ("hvideo-i2v", dict(strength=0.5), "strength"),
        ("hvideo-i2v", dict(pictures=()), "image"),
        ("hvideo", {}, "image"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(family, settings, param, checkpoint):
    with pytest.raises(RequestError) as caught:
        resolved(checkpoint(family), **dict(pictures=[sample_picture()]) | settings)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("transformer", "scale", "expected"),
    [
        (dict(target_size=960), 6.0, ("720p_i2v", 50)),
        (dict(target_size=640), 4.0, ("480p_i2v", 50)),
        (dict(target_size=960), 1.0, ("720p_i2v_distilled", 50)),
        (dict(target_size=640, use_meanflow=True), 1.0, ("480p_i2v_step_distilled", 12)),
    ],
)
def test_a_copy_is_known_by_its_configs(transformer, scale, expected, checkpoint, tmp_path):
    folder = write_released("hvideo-i2v", checkpoint("hvideo-i2v"), tmp_path / "m", shallow=False)
    edit(folder / "transformer/config.json", **transformer)
    edit(folder / "guider/guider_config.json", guidance_scale=scale)
    card_id = open_model(build_config(model=folder), weights=False).card_id
    settings = resolved(folder, [sample_picture(size=(160, 90))])
    assert (card_id.removeprefix(HUB), settings.num_inference_steps) == expected
    assert settings.guidance_scale == scale
    assert settings.size == {640: "848x480", 960: "1280x720"}[transformer["target_size"]]


def test_a_distilled_file_is_not_guided_by_its_bases_guider(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("hvideo"), tmp_path / "m")
    edit(folder / "transformer/config.json", target_size=640)
    file = saved(original_of(folder), tmp_path / "hunyuanvideo1.5_480p_t2v_cfg_distilled_fp16.safetensors")
    assert resolved(folder).guidance_scale == 6
    assert resolved(folder, engine=dict(transformer_weights_path=file)).guidance_scale == 1


def as_tencents(weights):
    """Its files have a block's query, key and value apart."""
    apart = {}
    for key, tensor in weights.items():
        if re.search("(img|txt)_attn_qkv", key):
            apart |= {key.replace("qkv", part): own.clone() for part, own in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            apart[key] = tensor
    return apart


def as_comfy_saves_them(weights):
    rules = {
        r"(t_embedder|_in)\.mlp\.0|(c_embedder)\.linear_1": r"\1\2.in_layer",
        r"(t_embedder|_in)\.mlp\.2|(c_embedder)\.linear_2": r"\1\2.out_layer",
        r"mod\.linear": "mod.lin",
        "attn_(qkv|proj)": r"attn.\1",
        "attn_q_norm": "attn.norm.query_norm",
        "attn_k_norm": "attn.norm.key_norm",
        r"mlp\.fc1": "mlp.0",
        r"mlp\.fc2": "mlp.2",
    }
    return {f"model.model.{key}": tensor for key, tensor in renamed(weights, rules).items()}


def test_the_original_names_are_those_of_the_released_files(checkpoint):
    names = as_tencents(original_of(checkpoint("hvideo-meanflow")))
    layers = {re.sub(r"(?<=blocks\.)\d+\.|\.(weight|bias)$", "", key) for key in names}
    stream = "mod.linear attn_q attn_k attn_v attn_q_norm attn_k_norm attn_proj mlp.fc1 mlp.fc2"
    refiner = "norm1 norm2 self_attn_qkv self_attn_proj mlp.fc1 mlp.fc2 adaLN_modulation.1"
    others = (
        "img_in.proj cond_type_embedding time_in.mlp.0 time_in.mlp.2 time_r_in.mlp.0 time_r_in.mlp.2"
        " txt_in.input_embedder txt_in.t_embedder.mlp.0 txt_in.t_embedder.mlp.2 txt_in.c_embedder.linear_1"
        " txt_in.c_embedder.linear_2 byt5_in.layernorm byt5_in.fc1 byt5_in.fc2 byt5_in.fc3 vision_in.proj.0"
        " vision_in.proj.1 vision_in.proj.3 vision_in.proj.4 final_layer.linear final_layer.adaLN_modulation.1"
    )
    assert layers == {
        *(f"double_blocks.{side}_{name}" for side in ("img", "txt") for name in stream.split()),
        *(f"txt_in.individual_token_refiner.blocks.{name}" for name in refiner.split()),
        *others.split(),
    }


@pytest.mark.slow
@pytest.mark.parametrize("layout", [as_tencents, as_comfy_saves_them])
def test_the_transformer_in_its_other_layouts(layout, checkpoint, tmp_path):
    folder = checkpoint("hvideo-meanflow")
    file = saved(layout(original_of(folder)), tmp_path / "transformer.safetensors")
    assert_same_as_folder("hvideo-meanflow", folder, transformer=file)


@pytest.mark.slow
def test_a_lora_may_name_a_layer_in_any_layout(checkpoint, tmp_path):
    random = torch.Generator().manual_seed(0)
    down, up = torch.randn(2, 64, generator=random) / 4, torch.randn(64, 2, generator=random)
    names = {
        "transformer.transformer_blocks.0.attn.to_v": up,
        "double_blocks.0.img_attn_v": up,
        "diffusion_model.double_blocks.0.img_attn.qkv": torch.cat([torch.zeros(128, 2), up]),
    }
    clips = []
    for index, (name, own) in enumerate(names.items()):
        save_file(
            {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": own}, file := tmp_path / f"{index}.safetensors"
        )
        clips.append(Rank(checkpoint("hvideo"), lora_path=str(file)).one(**small()))
    assert max(levels_apart(clips[0], clip) for clip in clips) <= 1
    assert levels_apart(clips[0], Rank(checkpoint("hvideo")).one(**small())) > 5


@pytest.mark.slow
def test_the_other_components_as_single_files(checkpoint, tmp_path):
    folder = checkpoint("hvideo-i2v")
    rules = {
        r"_blocks\.(\d)\.resnets": r".\1.block",
        r"_blocks\.(\d)\.(\w+)rs\.0": r".\1.\2",
        r"mid_block\.resnets\.0": "mid.block_1",
        r"mid_block\.resnets\.1": "mid.block_2",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"\.to_([qkv])": r".\1",
    }
    paths = dict(
        vae=saved(renamed(weights_of(folder, "vae"), rules), tmp_path / "vae.safetensors"),
        text_encoder=saved(weights_of(folder, "text_encoder"), tmp_path / "qwen.safetensors", "model."),
        text_encoder_2=saved(weights_of(folder, "text_encoder_2"), tmp_path / "byt5.safetensors"),
        image_encoder=saved(weights_of(folder, "image_encoder"), tmp_path / "siglip.safetensors", "vision_model."),
    )
    assert_same_as_folder("hvideo-i2v", folder, **paths)


def test_a_clip_starts_from_a_video_as_stock_does_from_its_noised_latents(rank, stock):
    video = sample_video(size=(48, 32))
    pipe = stock("hvideo").pipe
    with torch.no_grad():
        pixels = clip_pixels(video.frames(9, (48, 32)), torch.device("cpu"))
        clean = pipe.vae.encode(pixels).latent_dist.mode() * pipe.vae.config.scaling_factor
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    sigma = 9 * 0.5 / (1 + 8 * 0.5)  # half of the way, shifted
    request = small(num_frames=9, num_inference_steps=4)
    expected = stock("hvideo").pixels(**request, sigmas=[0.5, 0.25], latents=torch.lerp(clean, noise, sigma))
    assert_same_picture(rank("hvideo").one(**request, video=video, strength=0.5), expected)


@pytest.mark.slow
def test_tiles_are_stocks(checkpoint):
    vae = diffusers.AutoencoderKLHunyuanVideo15.from_pretrained(checkpoint("hvideo") / "vae")
    vae.enable_tiling()
    latents = torch.randn(1, 32, 2, 3, 19, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        ours = Rank(checkpoint("hvideo"), vae_use_tiling=True).family.decoder.vae.decode(latents)
        torch.testing.assert_close(ours, vae.decode(latents / vae.config.scaling_factor).sample, atol=1e-4, rtol=0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.slow
def test_the_released_vae_makes_no_large_tensor_of_a_whole_720p_clip(checkpoint, tmp_path):
    folder = write_released("hvideo", checkpoint("hvideo"), tmp_path / "m", shallow=True)
    device = torch.device("meta")
    vae = Rank(folder, device=device, dtype="bfloat16", diffusion_load_format="dummy").family.decoder.vae
    with torch.no_grad(), LargestTensor() as largest:
        pixels = vae.decode(torch.empty(1, 32, 31, 45, 80, device=device))
    assert pixels.shape == (1, 3, 121, 720, 1280)
    assert largest.elements <= 128 * 6 * 722 * 1282  # four frames and the two before them, padded


@pytest.mark.slow
def test_compiled_the_two_streams_share_their_graphs(checkpoint, stock):
    world = World(1)
    pictures, graphs, _ = world.run(run_compiled, checkpoint("hvideo-i2v"), "hvideo-i2v", {})[0]
    world.close()
    assert graphs == 2
    for request, picture in zip(mixed_requests("hvideo-i2v"), pictures, strict=True):
        assert_same_picture(picture, stock("hvideo-i2v").pixels(**request))


@pytest.mark.slow
def test_the_requests_that_its_stock_pipeline_served_are_served(checkpoint, stock):
    fields = dict(prompt=SIGN, negative_prompt="dull", num_inference_steps=2, num_frames=5, seed=3)
    with Server(checkpoint("hvideo-i2v"), "--dtype=float32", "--enforce-eager") as server:
        answer = httpx.post(
            f"{server.url}/v1/videos/sync",
            data=dict(fields, fps=16),
            files=dict(input_reference=("first.png", as_file(sample_picture()))),
            timeout=120,
        )
    assert answer.status_code == 200, answer.text
    assert_same_clip(answer.content, stock("hvideo-i2v").pixels(**fields, pictures=[sample_picture()]), 16)
