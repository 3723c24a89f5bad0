"""The names that vLLM-Omni's offline scripts import, used as those scripts use them."""

import argparse
import io
import json
import logging

import av
import numpy as np
import pytest
import torch

import impasto
from impasto import Omni, OmniDiffusionSamplingParams, OmniRequestOutput
from tests.support.requests import sample_picture, sample_voice
from tests.support.stock import assert_same_picture

FAMILY = "flux2-klein"
SMALL = dict(height=32, width=48, num_inference_steps=2, guidance_scale=4.0)
PICTURE = sample_picture(size=(64, 64))


@pytest.fixture(scope="module")
def omni(checkpoint):
    on_npu = impasto.is_npu()
    with Omni(checkpoint(FAMILY), dtype="float32", enforce_eager=True, vae_use_tiling=on_npu) as loaded:
        yield loaded


@pytest.mark.parametrize("pictures", [[], [PICTURE]], ids=["drawing", "editing"])
def test_a_script_for_any_model_gets_stocks_picture(pictures, omni, stock, caplog):
    name = impasto.get_model_class_name(omni)
    if pictures:
        prompt = impasto.build_image_to_image_prompt(
            model_class_name=name, prompt="a cat", negative_prompt=None, input_image=PICTURE, height=32, width=48
        )
    else:
        plain = {"prompt": "a cat", "modalities": ["image"]}
        prompt = impasto.build_text_to_image_prompt(model_class_name=name, prompt=plain, height=32, width=48)
    generator = torch.Generator(device=impasto.detect_device_type()).manual_seed(4)
    params = OmniDiffusionSamplingParams(**SMALL, generator=generator)
    extras = {"max_sequence_length": 32, "cfg_schedule": "constant", "use_norm": False, "system_prompt": None}
    with caplog.at_level(logging.WARNING, impasto.logger.name):
        impasto.apply_declared_extra_args(params, impasto.get_extra_body_params(name), extras)
    assert caplog.messages == ["Left out, since this model has no such setting: 'cfg_schedule', 'use_norm'"]
    assert not impasto.should_init_extra_args_for_non_diffusion_stages(name)
    assert (impasto.get_ar_input_builder(name), impasto.get_ar_tokenizer_validator(name)) == (None, None)

    (output,) = omni.generate(prompt, sampling_params_list=[impasto.clone_sampling_params(params)])
    expected = stock(FAMILY).pixels("a cat", 4, pictures=pictures, max_sequence_length=32, **SMALL)
    assert_same_picture(output.images[0], expected)


def test_the_oldest_edit_script_finds_its_picture_in_a_dict(omni, stock):
    (output,) = omni.generate(prompt="a cat", pil_image=PICTURE, seed=4, max_sequence_length=32, **SMALL)
    entry = output.request_output[0]
    assert isinstance(entry, dict)
    assert isinstance(entry, OmniRequestOutput)
    assert entry["images"] is entry.images
    expected = stock(FAMILY).pixels("a cat", 4, pictures=[PICTURE], max_sequence_length=32, **SMALL)
    assert_same_picture(entry["images"][0], expected)


def test_tensors_have_the_range_that_scripts_are_told(omni):
    (output,) = omni.generate("a cat", seed=4, output_type="pt", max_sequence_length=32, **SMALL)
    assert impasto.get_output_tensor_range(impasto.get_model_class_name(omni)) == "zero_to_one"
    assert 0 <= output.images[0].min() < 0.5 < output.images[0].max() <= 1


def test_a_model_is_known_before_it_is_loaded(omni, checkpoint, tmp_path):
    folder = checkpoint(FAMILY)
    assert impasto.resolve_model_class_name(folder) == impasto.get_model_class_name(omni) == "Flux2KleinPipeline"
    assert impasto.resolve_model_class_name(tmp_path) is None
    index = json.loads((folder / "model_index.json").read_text())
    assert impasto.get_hf_file_to_dict("model_index.json", str(folder)) == index
    assert impasto.get_hf_file_to_dict("config.json", "demo") is None
    assert {"guidance_scale_2", "flow_shift"} <= impasto.get_extra_body_params("WanPipeline")
    assert impasto.get_extra_body_params("CogVideoXPipeline") == frozenset()


def test_the_platform_leaves_a_scripts_flags_alone():
    parser = argparse.ArgumentParser()
    impasto.current_omni_platform.pre_register_and_update(parser)
    assert vars(parser.parse_args([])) == {}


@pytest.mark.parametrize(
    ("shaped", "channels"),
    [(lambda mono: None, []), (lambda mono: mono, [1]), (lambda mono: np.stack([mono, mono], axis=1), [2])],
    ids=["silent", "mono", "channels last"],
)
def test_frames_and_sound_become_a_clip(shaped, channels):
    frames = np.stack([np.asarray(PICTURE)] * 12)
    file = impasto.mux_video_audio_bytes(frames, shaped(sample_voice().samples[0]), fps=24.0, audio_sample_rate=16000)
    with av.open(io.BytesIO(file)) as clip:
        assert [(each.channels, each.rate) for each in clip.streams.audio] == [(count, 16000) for count in channels]
        assert (clip.streams.video[0].average_rate, len(list(clip.decode(video=0)))) == (24, 12)


def test_every_public_name_can_be_imported():
    assert all(getattr(impasto, name) is not None for name in impasto.__all__)
