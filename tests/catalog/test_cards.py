"""Which model card a checkpoint gets, and what is said of guidance that can do nothing. No model is loaded."""

import json
import logging
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.catalog.families import DEMO
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.errors import ConfigError
from impasto.families import FAMILIES
from impasto.request import Request
from tests.support.rank import Rank
from tests.support.requests import plain_request
from tests.support.stock import assert_same_picture, levels_apart

RELEASES = {hub_id: release for family in FAMILIES for hub_id, release in family.releases.items()}
TURBO, BASE = "Tongyi-MAI/Z-Image-Turbo", "Tongyi-MAI/Z-Image"
CONFIG, SCHEDULER, INDEX = "transformer/config.json", "scheduler/scheduler_config.json", "model_index.json"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def opened(checkpoint, tmp_path, caplog):
    """A family's configs, with some changes, in a folder of some name."""
    caplog.set_level(logging.INFO, "impasto")

    def open_copy(family, name, changes=None, **settings):
        folder = shutil.copytree(checkpoint(family), tmp_path / name)
        for file, values in (changes or {}).items():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))
        return open_model(build_config(model=folder, **settings), weights=False)

    return open_copy


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_every_card_is_a_release_that_its_own_id_names():
    for family in FAMILIES:
        ids = [each for each in family.cards if each != DEMO]
        for card in ids:
            facts = RELEASES[card].facts.items()
            alike = [each for each in ids if all(RELEASES[each].agrees_with(*fact) for fact in facts)]
            assert [each for each in alike if RELEASES[each].is_named(card)] == [card]


@given(
    st.sampled_from(["", "-", "_", " ", "."]),
    st.sampled_from([str.lower, str.upper, str]),
    st.sampled_from(["", "-Q4_K_M.gguf", "_fp8_e4m3fn_scaled.safetensors", "-bf16", "_nvfp4", "-int8-convrot"]),
)
def test_case_separators_and_formats_do_not_change_what_a_name_says(separator, case, ending):
    for words, card in (
        (["Z", "Image", "Turbo"], TURBO),
        (["Z", "Image"], BASE),
        (["Z", "Image", "De", "Turbo"], BASE),
    ):
        name = case(separator.join(words) + ending)
        assert [each for each in (TURBO, BASE) if RELEASES[each].is_named(name)] == [card]


@pytest.mark.parametrize(
    ("family", "name", "changes", "card", "reason"),
    [
        ("z-image", "Z-Image-Turbo", {}, TURBO, "the name 'Z-Image-Turbo'"),
        ("z-image", "models--Tongyi-MAI--Z-Image-Turbo/snapshots/0a1b", {}, TURBO, "the name 'models--Tongyi"),
        ("z-image", "Z-Image-Turbo-based-anime", {}, TURBO, "the name"),
        ("z-image", "Z-Image-Turbo-database", {}, TURBO, "the name"),
        ("z-image", "Z-Image-2601", {}, BASE, "the name"),
        ("z-image", "Z-Image-Turbo-2601", {}, TURBO, "the name"),
        ("qwen-image", "Qwen-Image-Anime-Edition", {}, "Qwen/Qwen-Image", "the name"),
        ("z-image", "z-image/base", {}, BASE, "the name 'base'"),
        ("z-image", "mine", {INDEX: {"_name_or_path": TURBO}}, TURBO, "its _name_or_path"),
        ("qwen-image", "Qwen-Image-2512", {}, "Qwen/Qwen-Image", "the name"),
        ("qwen-image", "mine", {CONFIG: {"num_layers": 60}}, "Qwen/Qwen-Image", "its size"),
        ("flux1-schnell", "mine", {}, "black-forest-labs/FLUX.1-schnell", "guidance_embeds=False"),
        ("flux2-distilled", "mine", {}, "black-forest-labs/FLUX.2-klein-4B", "is_distilled=True"),
        ("wan22", "mine", {}, "Wan-AI/Wan2.2-T2V-A14B-Diffusers", "two_stages=True"),
        ("wan22-5b", "mine", {}, "Wan-AI/Wan2.2-TI2V-5B-Diffusers", "expand_timesteps=True"),
        (
            "wan21-i2v",
            "mine",
            {CONFIG: {"num_layers": 40}, SCHEDULER: {"flow_shift": 5.0}},
            "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
            "shift of 5.0",
        ),
    ],
)
def test_the_card_is_found_and_the_log_says_why(family, name, changes, card, reason, opened, caplog):
    assert opened(family, name, changes).card_id == card
    (line,) = [message for message in caplog.messages if "card of" in message]
    assert card in line and reason in line
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("family", "name", "changes", "card", "warning"),
    [
        ("z-image", "turbo/mine", {}, None, "whether it is a distilled or a base model"),
        ("z-image", "mine", {CONFIG: {"n_layers": 30}, SCHEDULER: {"shift": 3.0}}, TURBO, "for sure"),
        ("z-image", "mine", {CONFIG: {"n_layers": 30}, SCHEDULER: {"shift": 6.0}}, BASE, "for sure"),
        ("z-image", "mine", {CONFIG: {"n_layers": 30}, SCHEDULER: {"shift": 2.0}}, BASE, "for sure"),
        ("flux1", "FLUX.1-schnell", {}, "black-forest-labs/FLUX.1-dev", "against other signs"),
        ("qwen-image", "Qwen-Image-Lightning", {}, "Qwen/Qwen-Image", "no card here is known to fit"),
    ],
)
def test_doubt_about_distillation_is_a_warning(family, name, changes, card, warning, opened, caplog):
    assert opened(family, name, changes).card_id == card
    (line,) = warnings(caplog)
    assert warning in line and "--model-card" in line


@pytest.mark.parametrize(
    ("base", "file", "card"),
    [
        ("Z-Image", "zImageTurbo_v2", TURBO),
        ("Z-Image-Turbo", "z_image_base_bf16", BASE),
        ("Z-Image-Turbo", "mine", TURBO),
        ("Z-Image-Turbo", "z_image_fp8_scaled", TURBO),  # which names only the family
        ("Z-Image-Turbo", "photo_zImage_fp8", TURBO),
        ("Z-Image", "zImageTurboBased_v1", TURBO),
        ("Z-Image", "turbo_zImage", TURBO),
        ("Z-Image-Turbo", "zimagebase", BASE),
        ("Z-Image-Turbo", "base_zImage", BASE),
        ("mine", "z_image_bf16", BASE),
    ],
)
def test_a_replaced_transformers_name_comes_before_the_bases(base, file, card, opened, checkpoint, tmp_path):
    (folder := tmp_path / "files/z-image").mkdir(parents=True)
    path = shutil.copy(checkpoint("z-image") / WEIGHTS, folder / f"{file}.safetensors")
    assert opened("z-image", base, transformer_weights_path=path).card_id == card


def test_undistilled_weights_on_a_distilled_base_are_guided(checkpoint, tmp_path):
    file = shutil.copy(checkpoint("flux2-klein") / WEIGHTS, tmp_path / "flux-2-klein-base-4b.safetensors")
    config = build_config(model=checkpoint("flux2-distilled"), transformer_weights_path=file)
    defaults = Intake(open_model(config), config).defaults
    assert (defaults.num_inference_steps, defaults.guided) == (50, True)


def test_the_flag_overrides(opened):
    assert opened("z-image", "a/Z-Image", model_card="z_image_turbo").card_id == TURBO
    assert opened("z-image", "Z-Image-Turbo", model_card="none").card == {}
    with pytest.raises(ConfigError, match=f"'Qwen-Image' is not of Z-Image; give {TURBO}, {BASE} or none"):
        opened("z-image", "mine", model_card="Qwen-Image")


def test_a_two_stage_card_fits_a_model_with_one_transformer(checkpoint):
    config = build_config(model=checkpoint("wan21"), model_card="Wan2.2-T2V-A14B")
    defaults = Intake(open_model(config), config).defaults
    assert (defaults.num_inference_steps, defaults.guidance_scale_2) == (40, None)


def test_z_image_turbo_takes_its_cards_eight_unguided_steps(checkpoint, tmp_path):
    rank = Rank(shutil.copytree(checkpoint("z-image"), tmp_path / "Z-Image-Turbo"))
    state = rank.state(prompt="a cat", seed=0, height=32, width=32)
    assert len(state.conditions) == 1
    assert state.scheduler.sigmas.tolist() == pytest.approx([1, 0.955, 0.9, 0.833, 0.75, 0.643, 0.5, 0.3, 0], abs=1e-3)


@pytest.mark.parametrize(("family", "blank"), [("qwen-image", " "), ("flux1", "")])
def test_true_cfg_scale_guides_without_a_negative_prompt(family, blank, checkpoint, stock):
    rank, request = Rank(checkpoint(family)), plain_request(family, negative_prompt=None, true_cfg_scale=4.0)
    guided = rank.one(**request)
    assert_same_picture(guided, stock(family).pixels(**request | {"negative_prompt": blank}))
    assert levels_apart(guided, rank.one(**request | {"true_cfg_scale": 1.0})) > 5


@pytest.mark.parametrize(
    ("family", "values", "warning"),
    [
        ("qwen-image", dict(true_cfg_scale=4, guidance_scale="4", negative_prompt="dull"), None),
        ("qwen-image", dict(true_cfg_scale=1, guidance_scale=1, negative_prompt=" "), None),
        ("qwen-image", dict(true_cfg_scale=1, guidance_scale=7), "guidance_scale has no effect: this model's"),
        ("qwen-image", dict(true_cfg_scale=1, negative_prompt="dull"), "guidance is off at true_cfg_scale=1"),
        ("z-image", dict(guidance_scale=0, negative_prompt="dull"), "negative_prompt has no effect"),
        ("z-image", dict(guidance_scale=0.5, negative_prompt="dull"), None),
        ("flux1", dict(guidance_scale=5), None),
        ("flux1", dict(negative_prompt="dull"), "guidance is off at true_cfg_scale=1"),
        ("flux1-schnell", dict(guidance_scale=5), "no input for it"),
        ("flux2-dev", dict(guidance_scale=5), None),
        ("flux2-distilled", dict(guidance_scale=4), "this checkpoint is distilled"),
        ("sd3-medium", dict(guidance_scale=0.5), "no effect below 1"),
        ("sd3-medium", dict(guidance_scale=1, skip_guidance_layers=[1]), "skip_guidance_layers has no effect"),
        ("sd3-without-t5", dict(negative_prompt_3="dull"), "no third text encoder"),
        ("wan22", dict(guidance_scale=1), None),
        ("wan22", dict(guidance_scale=1, guidance_scale_2=3), "guidance_scale_2 has no effect"),
        ("ltx2", dict(stg_scale=2), "cannot perturb"),
        ("omnigen2", dict(image_guidance_scale=2), "needs an input image"),
    ],
)
def test_guidance_that_can_do_nothing_is_reported(family, values, warning, checkpoint):
    config = build_config(model=checkpoint(family))
    intake = Intake(open_model(config), config)
    (job,) = intake.jobs("only", Request("a cat", values))
    assert [warning in each for each in job.warnings] == ([True] if warning else [])


def test_the_warning_reaches_the_caller(server):
    body = dict(prompt="a cat", size="32x32", num_inference_steps=1, negative_prompt="dull")
    assert "x-warning" not in server.generate(**body).headers
    answer = server.generate(**body, true_cfg_scale=1)
    assert answer.status_code == 200
    assert answer.headers["x-warning"] == "negative_prompt has no effect, since guidance is off at true_cfg_scale=1"
    assert server.log.count(f"Request {answer.headers['x-request-id']}: {answer.headers['x-warning']}") == 1
