"""The flags that `vllm serve --omni` has. vllm_flags.txt lists those of vLLM 0.32.0 and vLLM-Omni 0.32.0rc1."""

import argparse
import pickle
import re
import subprocess
from pathlib import Path

import pytest

from impasto.bench.workload import _read
from impasto.catalog.model import open_model
from impasto.cli import serve
from impasto.cli.engine_flags import engine_settings
from impasto.cli.http_flags import http_options
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.config.refused import advice_for
from impasto.engine.intake import Intake
from impasto.errors import ConfigError, nearest
from impasto.request import Request
from impasto.server.options import HttpOptions
from impasto.server.outer_layers import import_middleware
from impasto.server.serve import _tls

VLLM_FLAGS = Path(__file__).with_name("vllm_flags.txt").read_text().split()


def configured(*words):
    args = parse(["serve", *words])
    http_options(args)
    return build_config(model=args.model, **engine_settings(args))


@pytest.fixture(scope="module")
def own_flags():
    serve.add_arguments(parser := argparse.ArgumentParser())
    return set(parser._option_string_actions)


def test_every_flag_is_taken_or_has_advice_and_never_both(own_flags):
    wrong = [flag for flag in VLLM_FLAGS if (flag in own_flags) == bool(advice_for(flag))]
    assert wrong == []
    assert [flag for flag in own_flags if advice_for(flag)] == []


def test_advice_names_only_flags_that_exist(own_flags):
    named = {name for flag in VLLM_FLAGS for name in re.findall(r"--[a-z-]+", advice_for(flag) or "")}
    assert named - own_flags == {"--goal"}  # which is `impasto plan`'s


def test_no_flag_is_taken_for_a_typo_of_another(own_flags):
    assert [flag for flag in VLLM_FLAGS if nearest(flag, own_flags)] == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("hieght", "height"), ("heigt", "height"), ("heightt", "height"), ("heigbt", "height")),
        *(("Max-Frames", "max_frames"), ("prompt2", "prompt_2"), ("max_loras", None), ("prompt_3", None)),
        *(("guidance_scale_2", None), ("audio_cfg_scale", None), ("fp", None), ("", None)),
    ],
)
def test_only_a_slip_of_the_hand_gets_a_suggestion(typed, meant):
    known = ["height", "max_frames", "prompt_2", "guidance_scale", "audio_stg_scale", "fps"]
    assert nearest(typed, known) == (f" (did you mean {meant!r}?)" if meant else "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --max-model-len 4096", "max_sequence_length"),
        ("serve --enable-prefix-caching", "--no-enable-prompt-embed-cache"),
        ("serve -cc.mode=3", "--enforce-eager"),
        ("serve --cpu-offload-gb 4", "--enable-cpu-offload"),
        ("serve -dpl 2", "--num-replicas"),
        ("serve -p 8000", "-p is not a supported flag; `impasto serve --help` lists"),
        ("serve --headless-mode", "`impasto serve --help` lists"),
        ("generate cat -r 2", "`impasto generate --help` lists"),
        ("serve --load-format tensorizer", "use auto"),
        ("serve --root-path /a?b", "root_path"),
        ("serve --allowed-local-media-path /no/such/folder", "allowed_local_media_path"),
        ("serve --ssl-ciphers HIGH", "needs ssl_certfile"),
    ],
)
def test_a_refusal_says_what_to_use(line, message):
    command, *words = line.split()
    with pytest.raises(ConfigError, match=re.escape(message)):
        configured(*words) if command == "serve" else parse(line.split())


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            "--device-ids 2,3 -tp 2 -ep -asc 1",
            dict(devices=[2, 3], tensor_parallel_size=2, enable_expert_parallel=True),
        ),
        ("--max-num-queued-reqs 7", dict(max_queued_requests=7)),
        ("--device-memory-utilization 0.5", dict(gpu_memory_utilization=0.5)),
        ("--load-format dummy", dict(diffusion_load_format="dummy")),
        ("--load-format auto --hf-token --no-enable-prefix-caching --enable-log-requests --max-log-len 9", {}),
        ("--cpu-offload-gb 0 --swap-space=0", {}),
        ("--no-disable-log-stats --no-allow-credentials --allowed-local-media-path=", {}),
    ],
)
def test_a_flag_becomes_a_setting_or_asks_for_what_is_so(line, settings):
    assert configured(*line.split()) == build_config(**settings)


def test_a_file_may_turn_off_what_is_refused(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("enable-prefix-caching: false\nomni: true\nhf-token: hf_abc")
    config = configured("--config", str(file))
    assert (config.sets_aside, config.hf_token.get_secret_value()) == (True, "hf_abc")
    file.write_text("enable-prefix-caching: true")
    with pytest.raises(ConfigError, match=r"line 1: .* not a supported flag; the embeddings"):
        configured("--config", str(file))


def test_an_unknown_keyword_is_answered_with_those_that_exist():
    with pytest.raises(ConfigError, match=r"'n' is not a supported setting; the supported .* max_num_seqs, "):
        build_config(n=2)


@pytest.mark.parametrize(
    "settings",
    [dict(hf_token="hf_secret\nx"), dict(hf_token=["hf_secret"]), {"hf_token": "hf_secret", "hf-token": "hf_secret2"}],
)
def test_a_bad_token_is_not_quoted(settings):
    with pytest.raises(ConfigError, match="hf_token") as refusal:
        build_config(**settings)
    assert "secret" not in str(refusal.value)


def test_a_token_reaches_a_worker_and_is_never_printed():
    config = pickle.loads(pickle.dumps(configured("--hf-token", "hf_secret")))
    assert config.hf_token.get_secret_value() == "hf_secret"
    assert "secret" not in f"{config!r} {config.model_dump_json()}".replace("SecretStr", "")


def test_the_seed_makes_the_drawn_seeds_repeat():
    def drawn(seed):
        config = build_config(seed=seed)
        intake = Intake(open_model(config, weights=False), config)
        return [intake.jobs("id", Request("a cat", seed=own))[0].noise.seed for own in (None, 5, None)]

    first, given, second = drawn(0)
    assert drawn(0) == [first, 5, second] != drawn(1)
    assert len({first, given, second}) == 3


@pytest.mark.parametrize("path", ["nothing", "no.such_module.Thing", "json.nothing", "json.dumps", "json.JSONDecoder"])
def test_bad_middleware_stops_the_start(path):
    with pytest.raises(ConfigError, match="middleware"):
        import_middleware(path)(None)


@pytest.mark.parametrize("name", ["prompts.json", "prompts.txt"])
@pytest.mark.parametrize("third_line", ['"a dog",', '"a dog" "a hen"'])
def test_a_broken_array_of_prompts_is_blamed_on_its_own_line(name, third_line, tmp_path):
    (file := tmp_path / name).write_text(f'[\n"a cat",\n{third_line}\n]\n')
    with pytest.raises(ConfigError, match="line 3: "):
        _read(file)


def test_ssl_ciphers_chooses_the_ciphers(tmp_path):
    both = tmp_path / "both.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", both, "-out", both]
    subprocess.run([*command, "-subj", "/CN=test"], check=True, capture_output=True)
    context = _tls(HttpOptions(ssl_certfile=both, ssl_ciphers="ECDHE-ECDSA-AES256-GCM-SHA384"))
    older = [cipher["name"] for cipher in context.get_ciphers() if cipher["protocol"] == "TLSv1.2"]
    assert older == ["ECDHE-ECDSA-AES256-GCM-SHA384"]
    with pytest.raises(ConfigError, match="selects no cipher"):
        _tls(HttpOptions(ssl_certfile=both, ssl_ciphers="nonsense"))
