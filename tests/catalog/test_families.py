"""The registry, and each family's own rules for a request. None of this loads a model."""

import pickle
import shutil
from pathlib import Path

import pytest
from pydantic import ValidationError

from impasto import OmniDiffusionSamplingParams
from impasto.api.params import gather_options
from impasto.catalog.model import open_model
from impasto.catalog.registry import installed
from impasto.catalog.resolve import resolve_defaults
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.errors import RequestError
from impasto.request import Request
from impasto.samples import sample_job
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.requests import sample_picture, sample_voice
from tests.support.support_table import PAGE, with_current_table

PHOTO = sample_picture(size=(400, 300))
PERSON = dict(pictures=[PHOTO], voices=[sample_voice()])


@pytest.fixture
def job(checkpoint):
    def resolve(family, pictures=(), defaults=None, voices=(), **values):
        config = build_config(model=checkpoint(family), default_sampling_params=defaults)
        (only,) = Intake(open_model(config), config).jobs(
            "only", Request("a cat", values, pictures=pictures, voices=voices)
        )
        return only

    return resolve


@pytest.fixture
def settings(job):
    return lambda *arguments, **values: job(*arguments, **values).settings


def test_the_docs_table_is_the_registrys():
    page = Path(PAGE).read_text()
    assert page == with_current_table(page), "run: python -m tests.support.support_table"


@pytest.mark.parametrize("family", MATRIX | NATIVE)
def test_every_model_card_is_valid_and_its_inputs_are_as_listed(family, settings, checkpoint):
    spec = installed().families[(MATRIX | NATIVE)[family].pipeline]
    for card in spec.cards.values():
        assert spec.settings(prompt="", **card).model_fields_set >= card.keys()
    counts = spec.settings.picture_counts(open_model(build_config(model=checkpoint(family))).checkpoint)
    listed = "none" if counts[-1] == 0 else str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    assert spec.inputs.partition(";")[0] == listed


@pytest.mark.parametrize(
    ("family", "values", "size"),
    [
        ("qwen-edit", {}, (1184, 896)),
        ("qwen-edit", dict(width=50, height=50), (48, 48)),
        ("qwen-edit", dict(defaults=dict(width=512, height=256)), (512, 256)),
        ("qwen-layered", {}, (736, 544)),
        ("qwen-layered", dict(resolution=1024), (1184, 896)),
        ("longcat-edit", {}, (1184, 896)),
        ("flux2-klein", {}, (400, 288)),
        ("wan21-i2v", {}, (736, 544)),
        ("wan21-i2v", dict(defaults=dict(width=1280, height=720)), (1104, 832)),
        ("wan21-i2v", dict(width=64, height=64), (64, 64)),
    ],
)
def test_the_size_follows_the_picture_unless_it_is_given(family, values, size, settings):
    resolved = settings(family, [PHOTO], **values)
    assert (resolved.width, resolved.height) == size


def test_hunyuan_takes_a_size_as_a_shape_and_its_defaults_from_its_checkpoint(settings):
    assert [settings("hunyuan", **size).size for size in ({}, dict(width=1920, height=1080))] == ["auto", "80x48"]
    instruct = settings("hunyuan-instruct", width=768, height=1024)
    assert (instruct.size, instruct.bucket, instruct.guidance_scale, instruct.bot_task) == (
        "48x64",
        33,
        2.5,
        "think_recaption",
    )
    assert instruct.system_texts[0] == "Describe the image, then generate."


def test_omnigen2_takes_its_size_from_a_lone_picture(settings):
    sizes = [settings("omnigen2", [PHOTO] * count, guidance_scale_2=2).size for count in range(3)]
    assert sizes == ["1024x1024", "400x288", "1024x1024"]


@pytest.mark.parametrize(
    ("family", "values", "rows", "tokens_of_a_row"),
    [
        ("flux1", {}, 1, 16 + 512),
        ("flux1", dict(true_cfg_scale=2, max_sequence_length=64), 2, 16 + 64),
        ("sd3-medium", {}, 2, 16 + 77 + 256),
        ("z-image", dict(guidance_scale=0), 1, 16 + 32),
        ("wan21", dict(num_frames=1), 2, 16),
        ("ltx2", dict(num_frames=1, spatio_temporal_guidance_blocks=[1]), 3, 4),
        ("ltx23", dict(num_frames=1, spatio_temporal_guidance_blocks=[1]), 4, 4),
        ("ltx23", dict(num_frames=1, stg_scale=0, audio_stg_scale=0, modality_scale=1, audio_modality_scale=1), 2, 4),
        ("dreamid", dict(PERSON, num_frames=1), 4, 4 + 4),
        ("dreamid", dict(PERSON, num_frames=1, guidance_scale=1, audio_cfg_scale=1), 3, 4 + 4),
        ("dreamid", dict(PERSON, num_frames=1, video_ref_cfg_scale=0), 3, 4 + 4),
    ],
)
def test_the_estimate_counts_the_rows_that_run_and_the_text_that_passes_the_blocks(
    family, values, rows, tokens_of_a_row, job
):
    estimate = job(family, width=64, height=64, **values)
    assert (estimate.rows, estimate.tokens) == (rows, rows * tokens_of_a_row)


def test_unpadded_text_is_estimated_from_the_prompt_up_to_its_limit(settings):
    short = settings("z-image", guidance_scale=0, max_sequence_length=256)
    lengths = [short.model_copy(update={"prompt": "word " * words}).text_tokens for words in (1, 80, 1000)]
    assert lengths == [32, 128, 256]


@pytest.mark.parametrize("family", [*MATRIX, *NATIVE, "sdxl"])
def test_resolved_settings_are_frozen_and_leave_the_defaults_alone(family, checkpoint):
    model = open_model(build_config(model=checkpoint(family)))
    defaults = resolve_defaults(model, {})
    before = defaults.model_copy(deep=True)
    resolved = sample_job("only", model, defaults, "a cat", dict(width=128, height=64)).settings
    assert defaults == before
    for name in type(resolved).model_fields:
        with pytest.raises(ValidationError, match="frozen"):
            setattr(resolved, name, getattr(resolved, name))
    for name in resolved.__private_attributes__:
        with pytest.raises(AttributeError, match="frozen"):
            setattr(resolved, name, None)
    received = pickle.loads(pickle.dumps(resolved.model_copy(update={"prompt": "a dog"})))
    assert received.derive(prompt="a cat").model_dump() == resolved.model_dump()
    assert (received.inputs.references, received.rows) == (resolved.inputs.references, resolved.rows)


def test_a_derived_value_does_not_count_as_asked_for(settings):
    resolved = settings("qwen-edit", [PHOTO], true_cfg_scale=2)
    assert (resolved.width, resolved.negative_prompt) == (1184, " ")
    assert resolved.model_fields_set == {"prompt", "true_cfg_scale"}


def test_seconds_beat_a_default_number_of_frames(settings):
    assert settings("wan21", defaults=dict(num_frames=121, fps=24), seconds=2).num_frames == 49
    assert settings("ltx2", seconds=4).frames_made == 97


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("flux1", dict(max_sequence_length=513), "max_sequence_length"),
        ("flux2-dev", dict(negative_prompt="blurry"), "distilled, so it takes no negative_prompt"),
        ("flux2-distilled", dict(negative_prompt="blurry"), "distilled, so it takes no negative_prompt"),
        ("flux2-klein", dict(text_encoder_out_layers=[1, 2, 28]), "at most 27"),
        ("flux2-klein", dict(pictures=[sample_picture(size=(63, 64))]), "at least 64x64"),
        ("sd3-medium", dict(width=1552), "positions for at most 1536x1536"),
        ("sd3-medium", dict(skip_guidance_layers=[4]), "below 4"),
        ("sd3-medium", dict(clip_skip=2), "clip_skip must be below 2"),
        ("longcat", dict(enable_prompt_rewrite="perhaps"), "valid boolean"),
        ("longcat-edit", dict(pictures=[PHOTO] * 2), "takes 1 input image (got 2)"),
        ("qwen-layered", dict(pictures=[PHOTO], resolution=640, width=64), "one or the other"),
        ("wan21", dict(pictures=[PHOTO]), "takes no input image"),
        ("wan21", dict(voices=PERSON["voices"]), "takes no audio reference (got 1)"),
        ("omnigen2", dict(pictures=[PHOTO] * 6), "takes 0 to 5 input images"),
        ("omnigen2", dict(pictures=[sample_picture(size=(15, 40))] * 2), "an input image must be at least 16x16"),
        ("omnigen2", dict(guidance_scale=2, text_guidance_scale=3), "given twice"),
        ("omnigen2", dict(cfg_range=[0.5, 0.2]), "a start and then a later end"),
        (
            "omnigen2",
            dict(pictures=[PHOTO], guidance_scale=1, image_guidance_scale=2),
            "needs a guidance_scale above 1",
        ),
        ("hunyuan", dict(use_system_prompt="custom"), "needs a system_prompt"),
        ("hunyuan", dict(bot_task="think", drop_think=True), "drop_think needs"),
        ("hunyuan", dict(pictures=[PHOTO] * 2), "takes 0 to 1 input image"),
        ("hunyuan", dict(negative_prompt="blurry"), "takes no negative_prompt"),
        ("hunyuan", dict(bot_task="dance"), "bot_task"),
        ("hunyuan", dict(system_prompt="x", sys_type="en_vanilla"), "needs use_system_prompt to be 'custom'"),
        ("dreamid", dict(PERSON, fps=30), "fps"),
        ("dreamid", dict(PERSON, pictures=[]), "takes 1 to 2 input images"),
        ("wan21", dict(generate_sound=True), "generate_sound"),
        ("wan21-i2v", {}, "takes 1 input image (got 0)"),
        ("wan22-i2v", dict(pictures=[PHOTO] * 2, num_frames=1), "a first and a last image need"),
        ("ltx2", dict(width=32), "width must be at least 64"),
        ("ltx2", dict(stg_scale=-1), "stg_scale"),
        ("ltx2", dict(spatio_temporal_guidance_blocks=[2]), "below 2"),
        ("ltx2", dict(max_sequence_length=100), "max_sequence_length"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_it_is_queued(family, values, message, settings):
    with pytest.raises(RequestError) as caught:
        settings(family, **values)
    assert message in str(caught.value)


def test_vllm_omnis_defaults_are_applied_where_a_model_has_them_and_ask_nothing_elsewhere(settings):
    params = OmniDiffusionSamplingParams(guidance_rescale=0.0, layers=4, resolution=640, cfg_normalize=False)
    values = gather_options(params, {"generate_sound": "false"})
    assert (settings("ltx2", **values).guidance_rescale, settings("ltx2", **values).generate_sound) == (0, False)
    assert not settings("qwen-layered", [PHOTO], dict(cfg_normalize=True), **values).cfg_normalize
    assert settings("wan21", **values) == settings("wan21")


def test_an_encoders_weights_are_those_that_transformers_would_read(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("ltx2"), tmp_path / "ltx2")
    (folder / "text_encoder/diffusion_pytorch_model.safetensors").write_text("another library's copy")
    (file,) = open_model(build_config(model=folder)).checkpoint.weight_files("text_encoder")
    assert file.name == "model.safetensors"
