"""A family's three stages work apart: each has its own weights, and only plain data passes between them."""

from functools import cache
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.errors import CheckpointError
from impasto.models.loader import Loader
from impasto.models.tokens import Tokens
from impasto.weights.placeholders import pieces_of
from tests.support.checkpoints import MATRIX, NATIVE, VARIANTS
from tests.support.loras import kohya_lora, random_lora, save_lora
from tests.support.rank import Rank
from tests.support.released import write_released
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow, slow_except
from tests.support.stages import generate, generate_together, load_stages, pickled, prepare, take_step
from tests.support.stock import levels_apart

EVERY_FAMILY = slow_except(
    [*MATRIX, *NATIVE, *VARIANTS, "hunyuan"], "qwen-edit-2511", "sd3-medium", "wan21-i2v", "ltx2", "hunyuan-instruct"
)
VAE_HALVES = {Stage.ENCODE: ("encoder.", "quant_conv."), Stage.DECODE: ("decoder.", "post_quant_conv.")}


@pytest.fixture(scope="module")
def rank(checkpoint):
    return cache(lambda family: Rank(checkpoint(family), model_card="none"))


def stages_apart(rank):
    """The rank's encoder, denoiser and decoder, each loaded with no other."""
    families = [load_stages(rank.model, rank.config, [stage]) for stage in Stage]
    assert [len(list(family.children())) for family in families] == [1, 1, 1]
    return families[0].encoder, families[1].denoiser, families[2].decoder


def tensors_read(rank, stage):
    """The component and the key of each stored tensor that the stage loads."""
    read = set()
    fill = Loader._fill

    def recording_fill(loader, module, *args, **kwargs):
        read.update((piece.component, piece.key) for weight in module.parameters() for piece in pieces_of(weight))
        fill(loader, module, *args, **kwargs)

    with patch.object(Loader, "_fill", recording_fill):
        load_stages(rank.model, rank.config, [stage])
    return read


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_stages_loaded_apart_give_the_same_picture_as_together(family, rank):
    request = plain_request(family, num_inference_steps=2)
    expected, expected_sound = generate_together(rank(family), **request)
    job = rank(family).job("only", **request)
    pixels, sound = generate(job, *stages_apart(rank(family)), carry=pickled)
    assert expected.std() > 10
    assert np.array_equal(pixels, expected)
    assert (sound is not None) == family.startswith(("ltx", "dreamid", "minimax"))
    if sound is not None:
        assert np.array_equal(sound.samples, expected_sound.samples)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_no_stage_reads_anothers_weights(family, rank):
    read = {stage: tensors_read(rank(family), stage) for stage in Stage}
    components = {stage: {component for component, _ in tensors} for stage, tensors in read.items()}
    transformers = {"transformer", "transformer_2", "transformer_ref"}
    for_second_stage = {"latent_upsampler", "vae"} if family == "ltx25" else set()
    assert {"transformer"} <= components[Stage.DENOISE] <= transformers | for_second_stage
    assert {key for part, key in read[Stage.DENOISE] if part == "vae"} <= {"latents_mean", "latents_std"}
    assert {"vae"} <= components[Stage.DECODE] <= {"vae", "audio_vae", "sound_vae", "vocoder"}
    assert not components[Stage.ENCODE] & {*transformers, "vocoder"}
    for stage, other in [(Stage.ENCODE, Stage.DECODE), (Stage.DECODE, Stage.ENCODE)]:
        assert [key for part, key in read[stage] if part.endswith("vae") and key.startswith(VAE_HALVES[other])] == []
    in_both = {key for _, key in read[Stage.ENCODE] & read[Stage.DECODE]}
    # Both halves of a VAE need the statistics of its latents, which MMAudio, LTX-2 and FLUX.2 store as tensors.
    assert in_both <= {"data_mean", "data_std", "latents_mean", "latents_std", "bn.running_mean", "bn.running_var"}


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_stages_of_one_rank_share_no_module(family, rank):
    modules = [set(stage.modules()) for stage in rank(family).family.children()]
    assert len(modules) == 3
    assert not any(first & second for first, second in combinations(modules, 2))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("hunyuan-instruct", {}),
        slow("omnigen2", {}),
        slow("longcat", dict(enable_prompt_rewrite=True)),
        slow("qwen-layered", dict(prompt="")),
    ],
)
def test_stages_that_sample_leave_the_global_generator_alone(family, settings, rank):
    loaded = rank(family)
    before = torch.get_rng_state()
    generate_together(loaded, **plain_request(family, num_inference_steps=2, seed=5) | settings)
    assert torch.equal(torch.get_rng_state(), before)


def tokens_in(value):
    """The tokens that pass through a block, among its arguments."""
    if isinstance(value, list | tuple):
        return sum(map(tokens_in, value))
    return len(value.values) if isinstance(value, Tokens) else 0


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_next_step_foretells_the_rows_and_the_tokens_that_the_blocks_get(family, rank):
    stages = rank(family).family
    denoiser = stages.denoiser
    seen = []

    def count(_, arguments):
        is_bare = isinstance(arguments[0], Tensor)  # HunyuanImage's blocks take no `Tokens`
        seen.append(len(arguments[0]) if is_bare else tokens_in(arguments))

    hooks = [network.blocks[0].register_forward_pre_hook(count) for network in denoiser.networks]
    requests = mixed_requests(family)
    if family == "z-image":
        requests[1]["cfg_truncation"] = 0.2
    if family == "omnigen2":
        requests[1]["cfg_range"] = (0.0, 0.5)
    for request in requests:
        job = rank(family).job("only", **request)
        state = prepare(denoiser, job, stages.encoder.run(job.settings))
        for _ in range(job.settings.num_inference_steps):
            foretold = denoiser.next_step(state)
            rows = len(denoiser.branches(state))
            take_step(denoiser, state)
            assert foretold == (rows, seen[-1])
        assert denoiser.next_step(state) == (0, 0)
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    "components", [["transformer"], ["text_encoder"], ["transformer", "text_encoder"]], ids="+".join
)
@pytest.mark.parametrize("is_merged", [True, False], ids=["at-start", "by-request"])
def test_an_adapter_applies_to_stages_apart_whichever_of_them_it_changes(
    components, is_merged, checkpoint, rank, stock, tmp_path
):
    path = save_lora(random_lora(stock("flux1").pipe, components), tmp_path / "a.safetensors")
    plain = plain_request("flux1", num_inference_steps=2)
    request = plain if is_merged else plain | dict(lora={"name": path.name})
    settings = dict(lora_path=path) if is_merged else dict(lora_dir=tmp_path)
    adapted = Rank(checkpoint("flux1"), model_card="none", **settings)
    pixels, _ = generate(adapted.job("only", **request), *stages_apart(adapted), carry=pickled)
    assert np.array_equal(pixels, generate_together(adapted, **request)[0])
    assert levels_apart(pixels, generate_together(rank("flux1"), **plain)[0]) > 1


@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.parametrize("stage", [Stage.DENOISE, slow(Stage.DECODE)])
def test_with_adapters_allowed_a_worker_still_holds_only_its_own_stage(family, stage, rank, tmp_path):
    model = rank(family).model
    plain = load_stages(model, rank(family).config, [stage])
    adaptable = load_stages(model, rank(family).config.model_copy(update=dict(lora_dir=tmp_path)), [stage])
    assert adaptable.state_dict().keys() == plain.state_dict().keys()
    assert {weight.device.type for weight in adaptable.parameters()} == {"cpu"}


def test_a_worker_with_one_stage_refuses_an_adapter_for_another_model(checkpoint, tmp_path):
    path = save_lora(kohya_lora({"transformer.blocks.0.q": (8, 8)}), tmp_path / "wrong.safetensors")
    config = build_config(model=checkpoint("qwen-image"), lora_path=path)
    with pytest.raises(CheckpointError, match=r"wrong\.safetensors' matches no layer"):
        load_stages(open_model(config), config, [Stage.DECODE])


def test_preparing_under_an_adapter_is_no_fall_back_and_leaves_the_other_lanes_compiled(checkpoint, stock, tmp_path):
    save_lora(random_lora(stock("flux1").pipe, ["transformer", "text_encoder"]), tmp_path / "a.safetensors")
    adapted = Rank(checkpoint("flux1"), compiled=True, lora_dir=tmp_path)
    job = adapted.job("only", **plain_request("flux1"), lora={"name": "a"})
    with patch("torch.compiler.set_stance", wraps=torch.compiler.set_stance) as set_stance:
        encoded = adapted.family.encoder.run(job.settings)
        prepare(adapted.family.denoiser, job, encoded)
    assert not set_stance.called  # which is the whole process's
    assert adapted.compiler.fallbacks.take() == {}


@pytest.mark.slow
def test_seven_replicas_of_flux2_dev_and_an_encoder_device_hold_the_encoder_once(checkpoint, tmp_path):
    folder = write_released("flux2-dev", checkpoint("flux2-dev"), tmp_path / "released", shallow=False)
    options = dict(model=folder, diffusion_load_format="dummy", num_replicas=7)
    pooled = build_config(**options, encoder_devices=[7])
    unpooled = build_config(**options)
    model = open_model(pooled)

    @cache
    def bytes_of(stages):
        family = load_stages(model, pooled, stages, "meta", torch.bfloat16)
        return sum(weight.nbytes for weight in family.parameters())

    encoder_bytes = bytes_of(frozenset([Stage.ENCODE]))
    other_bytes = bytes_of(frozenset([Stage.DENOISE, Stage.DECODE]))
    print(f"encoder: {encoder_bytes:,} bytes; denoiser and decoder: {other_bytes:,}")
    assert encoder_bytes > 30e9
    assert other_bytes > 60e9
    assert sum(bytes_of(group.stages) for group in pooled.groups) == 7 * other_bytes + encoder_bytes
    assert sum(bytes_of(group.stages) for group in unpooled.groups) == 7 * (other_bytes + encoder_bytes)
