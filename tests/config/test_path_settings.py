"""The settings that name files, in ours and in the peers' spellings."""

import shlex

import pytest

from impasto.cli.engine_flags import engine_settings
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.errors import ConfigError


def configured(line):
    config = build_config(**engine_settings(parse(["serve", *shlex.split(line)])))
    return config.component_paths, config.weights_paths


@pytest.mark.parametrize(
    ("line", "whole", "weights"),
    [
        ("--transformer-weights-path a.gguf --transformer-path b", dict(transformer="b"), dict(transformer="a.gguf")),
        ("--component-paths.text-encoder a --component_paths.vae=2512", dict(text_encoder="a", vae="2512"), {}),
        ("--component-weights-paths.transformer_2 a", {}, dict(transformer_2="a")),
        (
            """--diffusion-quantization-config '{"method":"gguf","gguf_model":"a/b:Q4"}'""",
            {},
            dict(transformer="a/b:Q4"),
        ),
        ("-q gguf --gguf-model a.gguf", {}, dict(transformer="a.gguf")),
        (
            "--model-paths.transformer a --diffusion-quantization-config.transformer.method int8_convrot",
            dict(transformer="a"),
            {},
        ),
        ("""--quantization-config '{"transformer":{"method":"torchao","quant_type":{}},"vae":null}'""", {}, {}),
    ],
)
def test_each_spelling_names_the_component(line, whole, weights):
    assert configured(line) == (whole, weights)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--transformer-weights-path a --gguf-model b", "given twice"),
        ("--transformer-path a --component-paths.transformer b", "component_paths.transformer is given twice"),
        ("--component-paths.vae ''", "must be a path"),
        ("--component-paths a", "must be a JSON object"),
        ("--quantization-config.text_encoder.method fp8", "only the transformer is quantized"),
    ],
)
def test_a_slip_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        configured(line)


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--config", "component-paths.vae: a\ncomponent_paths: {text-encoder: b}"),
        ("--deploy-config", "stages: [{engine_args: {component_paths.vae: a, model_paths: {text_encoder: b}}}]"),
    ],
)
def test_a_flag_beats_a_file_only_for_the_component_that_it_names(flag, text, tmp_path):
    (file := tmp_path / "settings.yaml").write_text(text)
    assert configured(f"{flag} {file}") == (dict(vae="a", text_encoder="b"), {})
    assert configured(f"{flag} {file} --component-paths.vae c") == (dict(vae="c", text_encoder="b"), {})
