"""Adapters against the stock pipeline with peft, on one rank and on two."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from impasto.errors import CheckpointError, ConfigError, RequestError
from impasto.messages import Assist, Decode, Sleep, Step, Team, Wake
from impasto.worker.team import Teams
from impasto.worker.warm_up import warm_up
from tests.support.loras import assert_applied_both_ways, both_ways, kohya_lora, random_lora, save_lora, stock_with
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.selection import slow, slow_except
from tests.support.stock import assert_same_picture, levels_apart

PARTS = {
    "flux1": ("transformer", "text_encoder"),
    "sd3-medium": ("transformer", "text_encoder", "text_encoder_2"),
    "ltx2": ("transformer", "connectors"),
}
REQUEST = plain_request("qwen-image", num_inference_steps=2)
LAYER = "transformer.transformer_blocks.0.attn.to_q"


@pytest.mark.parametrize(
    "family",
    slow_except(
        ["qwen-image", "qwen-edit-2511", "z-image", "flux2-klein", "longcat", "ovis", "wan21-i2v", *PARTS],
        "qwen-image",
        "z-image",
        "flux1",
    ),
)
def test_an_adapter_of_every_layer_gives_the_stock_picture(family, checkpoint, stock, tmp_path):
    weights = random_lora(stock(family).pipe, PARTS.get(family, ["transformer"]))
    path, request = save_lora(weights, tmp_path / "all.safetensors"), plain_request(family, num_inference_steps=2)
    expected = stock_with(checkpoint(family), request, (path, 0.7, {}))
    assert_applied_both_ways(checkpoint(family), request, path, 0.7, expected)


@pytest.mark.parametrize("family", slow_except(["omnigen2", "wan21", "z-image"], "z-image"))
def test_merging_and_the_side_path_agree_in_bfloat16(family, checkpoint, tmp_path):
    folder, request = checkpoint(family), plain_request(family, num_inference_steps=2)
    stored = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    shapes = {key.removesuffix(".weight"): each.shape for key, each in stored.items() if key.endswith(".weight")}
    weights = kohya_lora({f"transformer.{name}": size for name, size in shapes.items() if len(size) == 2})
    plain_names = {key.replace("_down", "_A").replace("_up", "_B"): weights[key] for key in weights if "lora" in key}
    path = save_lora(plain_names, tmp_path / "a.safetensors")
    side, merged = (each.astype(int) for each in both_ways(folder, path, request, dtype="bfloat16"))
    plain = Rank(folder, dtype="bfloat16").one(**request)
    assert np.abs(side - merged).mean() < 0.25 * np.abs(plain - merged).mean()


def shape(pipe, name):
    component, _, layer = name.partition(".")
    return getattr(pipe, component).get_submodule(layer).weight.shape


def kohya_flux(pipe):
    width, clip = shape(pipe, LAYER)[0], "text_encoder.encoder.layers.0"
    return kohya_lora(
        {
            "lora_unet_double_blocks_0_img_attn_qkv": (3 * width, width),
            "lora_unet_double_blocks_0_img_attn_proj": (width, width),
            "lora_unet_single_blocks_0_linear2": shape(pipe, "transformer.single_transformer_blocks.0.proj_out"),
            "lora_te1_text_model_encoder_layers_0_self_attn_v_proj": shape(pipe, f"{clip}.self_attn.v_proj"),
            "lora_te1_text_model_encoder_layers_0_self_attn_out_proj": shape(pipe, f"{clip}.self_attn.out_proj"),
            "lora_te1_text_model_encoder_layers_0_mlp_fc1": shape(pipe, f"{clip}.mlp.fc1"),
        }
    )


def kohya_qwen(pipe):
    return kohya_lora({f"lora_unet_transformer_blocks_0_attn_to_{part}": shape(pipe, LAYER) for part in "qv"})


def comfy_wan(pipe):
    names = [f"diffusion_model.blocks.0.{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"]
    size = shape(pipe, "transformer.blocks.0.attn1.to_q")
    return kohya_lora(dict.fromkeys(names, size)) | {"diffusion_model.blocks.0.norm3.diff": torch.zeros(size[0])}


@pytest.mark.parametrize(("family", "make"), [("flux1", kohya_flux), ("qwen-image", kohya_qwen), ("wan21", comfy_wan)])
def test_other_trainers_formats(family, make, checkpoint, stock, tmp_path):
    path = save_lora(make(stock(family).pipe), tmp_path / "other.safetensors")
    request = plain_request(family, num_inference_steps=2)
    expected = stock_with(checkpoint(family), request, (path, 1.5, {}))
    assert_applied_both_ways(checkpoint(family), request, path, 1.5, expected)


def test_alphas_come_from_the_metadata_or_from_a_peft_folder(checkpoint, stock, tmp_path):
    folder = checkpoint("qwen-image")
    weights = random_lora(stock("qwen-image").pipe, ranks=[4], wanted=lambda name: name.endswith(("to_q", "to_v")))
    config = dict(r=4, lora_alpha=2, alpha_pattern={"to_v": 7}, use_rslora=True, target_modules=["to_q", "to_v"])
    path = save_lora(weights, tmp_path / "a.safetensors", {f"transformer.{key}": each for key, each in config.items()})
    expected = stock_with(folder, REQUEST, (path, 1.0, {}))
    assert_applied_both_ways(folder, REQUEST, path, 1.0, expected)
    renamed = {key.replace("transformer.", "base_model.model.", 1): each for key, each in weights.items()}
    save_lora(renamed, tmp_path / "peft/adapter_model.safetensors")
    (tmp_path / "peft/adapter_config.json").write_text(json.dumps(config))
    assert_applied_both_ways(folder, REQUEST, tmp_path / "peft", 1.0, expected)


@pytest.mark.slow
def test_each_of_wan_22s_transformers_gets_its_own_file(checkpoint, stock, tmp_path):
    folder, request = checkpoint("wan22"), plain_request("wan22")
    high, low = (
        save_lora(random_lora(stock("wan22").pipe, seed=seed), tmp_path / f"pair/{level}_noise_model.safetensors")
        for seed, level in enumerate(["high", "low"])
    )
    expected = stock_with(folder, request, (high, 1.0, {}), (low, 1.0, {"load_into_transformer_2": True}))
    assert_applied_both_ways(folder, request, high.parent, 1.0, expected)
    paths = [high.rename(tmp_path / "1.safetensors"), low.rename(tmp_path / "2.safetensors")]
    assert_same_picture(Rank(folder, lora_path=paths, lora_backend="distill").one(**request), expected)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, stock):
    """Adapters for Qwen-Image. `b` has biases too."""
    folder, pipe = tmp_path_factory.mktemp("loras"), stock("qwen-image").pipe
    save_lora(random_lora(pipe), folder / "a.safetensors")
    save_lora(random_lora(pipe, seed=1, bias=True), folder / "b.safetensors")
    save_lora(kohya_lora({"transformer.blocks.0.q": (8, 8)}), folder / "wrong.safetensors")
    return folder


BATCH = [REQUEST | {"lora": lora} for lora in ({"name": "a"}, None, {"name": "b"}, {"name": "a", "scale": -0.5})]


@pytest.fixture(scope="module")
def batch_pictures(checkpoint, stock, shelf):
    folder, a, b = checkpoint("qwen-image"), shelf / "a.safetensors", shelf / "b.safetensors"
    first, *rest = (stock_with(folder, REQUEST, (path, scale, {})) for path, scale in [(a, 1), (b, 1), (a, -0.5)])
    return [first, stock("qwen-image").pixels(**REQUEST), *rest]


def refusal(rank, lora):
    return str(*rank.admit(rank.job("bad", **REQUEST, lora=lora)).failures.values())


def run_batch(folder, shelf, settings):
    rank = Rank(folder, lora_dir=shelf, **settings)
    error, pictures = refusal(rank, {"name": "wrong"}), rank.run(BATCH, join_at=(0, 0, 1, 1))
    merged = Rank(folder, lora_path=shelf / "b.safetensors", **settings)
    return error, [*pictures, rank.one(**REQUEST), merged.one(**REQUEST)]


@pytest.mark.parametrize(
    "settings",
    [
        dict(tensor_parallel_size=2),
        dict(ulysses_degree=2, enable_layerwise_offload=True),
        slow(dict(ring_degree=2, enable_cpu_offload=True)),
        slow(dict(cfg_parallel_size=2)),
        slow(dict(data_parallel_size=2)),
        dict(use_hsdp=True, hsdp_shard_size=2),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_mixed_batch_is_right_on_two_ranks_after_a_bad_adapter(settings, world, checkpoint, shelf, batch_pictures):
    errors, pictures = zip(*world(2).run(run_batch, checkpoint("qwen-image"), shelf, settings), strict=True)
    assert errors[0] == errors[1]
    assert "the LoRA 'wrong' matches no layer" in errors[0]
    for (one, other), expected in zip(zip(*pictures, strict=True), batch_pictures + batch_pictures[1:3], strict=True):
        assert_same_picture(other if one is None else one, expected)


def test_flux_s_joined_layers_and_text_encoder_under_tensor_parallelism(world, checkpoint, stock, tmp_path):
    folder, request = checkpoint("flux1"), plain_request("flux1", num_inference_steps=2)
    path = save_lora(random_lora(stock("flux1").pipe, PARTS["flux1"], bias=True), tmp_path / "a.safetensors")
    expected = stock_with(folder, request, (path, 1.0, {}))
    for picture in world(2).run(both_ways, folder, path, request, tensor_parallel_size=2)[0]:
        assert_same_picture(picture, expected)


def lose_on_one_rank(folder, shelves):
    rank = Rank(folder, lora_dir=shelves[dist.get_rank()], tensor_parallel_size=2)
    job = rank.job("lost", **REQUEST, lora={"name": "a"})
    if dist.get_rank() == 1:
        job.settings.loras[0].files[0].path.unlink()
    return rank.admit(job).failures[job.id], rank.one(**REQUEST)


def test_a_file_that_one_rank_lacks_fails_the_request_on_all(world, checkpoint, stock, tmp_path, batch_pictures):
    shelves = [save_lora(random_lora(stock("qwen-image").pipe), tmp_path / n / "a.safetensors").parent for n in "01"]
    results = world(2).run(lose_on_one_rank, checkpoint("qwen-image"), shelves)
    assert {(type(error), str(error)) for error, _ in results} == {
        (RequestError, "the LoRA 'a' cannot be loaded on every rank")
    }
    assert_same_picture(results[0][1], batch_pictures[1])


def lend_a_hand(folder, shelf, places):
    """Rank 0 leads. The file of its second request is replaced before rank 1 has read it."""
    rank, team, pictures = Rank(folder, lora_dir=shelf), Team(places, 0), []
    rank.runner.teams = Teams(places[dist.get_rank()], torch.device("cpu"))
    forwards = []
    rank.family.denoiser.register_forward_hook(lambda *_: forwards.append(None))
    if dist.get_rank() == 1:
        for _ in range(4):
            rank.runner.execute(Assist(team))
        return len(forwards)
    for name in "ab":
        job = rank.job(name, **REQUEST, lora={"name": name})
        rank.admit(job)
        if name == "b":
            shutil.copy(shelf / "a.safetensors", shelf / "b.safetensors")
        for _ in range(2):
            rank.runner.execute(Step([job.id], team))
        pictures.append(rank.runner.execute(Decode([job.id])).outputs[job.id].data)
    return pictures


def test_an_elastic_helper_applies_the_adapter_or_stands_aside(world, checkpoint, shelf, batch_pictures, tmp_path):
    places = tuple(str(shutil.copytree(shelf, tmp_path / name)) for name in "01")
    pictures, helped = world(2).run(lend_a_hand, checkpoint("qwen-image"), tmp_path / "0", places)
    assert helped == 2
    for picture, expected in zip(pictures, batch_pictures[::2], strict=True):
        assert_same_picture(picture, expected)


def test_start_up_adapters_add_up_and_a_request_s_comes_on_top(checkpoint, shelf):
    folder, a, b = checkpoint("qwen-image"), shelf / "a.safetensors", shelf / "b.safetensors"
    rank = Rank(folder, lora_path=[a, b], lora_scale=[0.25, 0.5], lora_dir=shelf)
    expected = stock_with(folder, REQUEST, (a, 0.75, {}), (b, 0.5, {}))
    assert_same_picture(rank.one(**REQUEST, lora={"name": "a", "scale": 0.5}), expected)


@pytest.mark.slow
def test_no_adapter_compiles_anything_after_the_warm_up(checkpoint, shelf, batch_pictures):
    torch.compiler.reset()
    rank = Rank(checkpoint("qwen-image"), compiled=True, lora_dir=shelf)
    warm_up(rank.runner, rank.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for picture, expected in zip(rank.run(BATCH), batch_pictures, strict=True):
            assert_same_picture(picture, expected)
    assert rank.compiler.enabled


@pytest.mark.parametrize("method", ["int8", "fp8"])
def test_quantized_blocks_keep_the_adapter(method, checkpoint, shelf, batch_pictures):
    adapted, plain = (each.astype(int) for each in batch_pictures[:2])
    for picture in both_ways(checkpoint("qwen-image"), shelf / "a.safetensors", REQUEST, quantization=method):
        assert np.abs(picture - adapted).mean() < 0.4 * np.abs(plain - adapted).mean()


def test_with_the_step_cache_and_after_sleep(checkpoint, shelf):
    folder, request = checkpoint("qwen-image"), REQUEST | dict(num_inference_steps=12)
    settings = dict(cache_backend="tea_cache", cache_config={"threshold": 100}, enable_sleep_mode=True)
    expected = Rank(folder, lora_path=shelf / "a.safetensors", **settings).one(**request)
    assert levels_apart(expected, Rank(folder, lora_path=shelf / "a.safetensors").one(**request)) > 1
    rank = Rank(folder, lora_dir=shelf, **settings)
    for _ in range(2):
        assert_same_picture(rank.run([request, request | {"lora": {"name": "a"}}])[1], expected)
        rank.runner.execute(Sleep())
        rank.runner.execute(Wake())


def test_a_running_request_keeps_its_weights_when_the_file_is_replaced(checkpoint, stock, tmp_path, batch_pictures):
    pipe, rank = stock("qwen-image").pipe, Rank(checkpoint("qwen-image"), lora_dir=tmp_path)
    path = save_lora(random_lora(pipe), tmp_path / "a.safetensors")
    job = rank.job("old", **REQUEST, lora={"name": "a"})
    rank.admit(job)
    for other in range(6):  # more than stay loaded
        save_lora(random_lora(pipe, ranks=[other + 1]), path)
        rank.state(**REQUEST, lora={"name": "a"})
    save_lora(random_lora(pipe, seed=1, bias=True), path)
    for _ in range(2):
        rank.runner.execute(Step([job.id]))
    assert_same_picture(rank.runner.execute(Decode([job.id])).outputs[job.id].data, batch_pictures[0])
    assert_same_picture(rank.one(**REQUEST, lora={"name": "a"}), batch_pictures[2])


def test_weights_that_would_not_be_applied_are_an_error(checkpoint, stock, tmp_path):
    pipe, folder = stock("qwen-image").pipe, checkpoint("qwen-image")
    good, down = random_lora(pipe, wanted=LAYER.__eq__), f"{LAYER}.lora_A.weight"
    unread = f"transformer.transformer_blocks.{len(pipe.transformer.transformer_blocks) - 1}.attn.to_add_out"
    faults = {
        "matches no layer of this model": {key.replace("to_q", "query"): each for key, each in good.items()},
        "matches no layer that this model runs": random_lora(pipe, wanted=unread.__eq__),
        "layers that this model lacks": good | {key.replace(".0.", ".99."): each + 0 for key, each in good.items()},
        "would not be applied": good | {f"{LAYER}.diff": torch.ones(3)},
        "to_q.lora_mid": good | {f"{LAYER}.lora_mid.weight": torch.ones(2)},
        "twice, under two names": good
        | {key.replace("_blocks.0.", "_blocks_0_"): each + 0 for key, each in good.items()},
        "has DoRA magnitudes of shape": good | {f"{LAYER}.dora_scale": torch.ones(3)},
        "that is not one number": good | {f"{LAYER}.alpha": torch.ones(3)},
        "has a bias for": good | {"transformer.txt_norm.diff_b": torch.ones(3)},
        "is for another model": good | {down: good[down][:, :5].contiguous()},
        "do not fit each other": good | {down: good[down][:1]},
        "lacks one of the two": {down: good[down]},
        "not finite": good | {down: good[down] * torch.nan},
    }
    rank = Rank(folder, lora_dir=tmp_path)
    for index, (message, weights) in enumerate(faults.items()):
        path = save_lora(weights, tmp_path / f"{index}.safetensors")
        assert message in (error := refusal(rank, {"name": str(index)}))
        assert str(tmp_path) not in error
        with pytest.raises(CheckpointError, match=message):
            Rank(folder, lora_path=path)


def test_a_model_that_takes_no_adapter_says_so(checkpoint, shelf):
    with pytest.raises(ConfigError, match="lora_dir cannot apply"):
        Rank(checkpoint("hunyuan"), lora_dir=shelf)
