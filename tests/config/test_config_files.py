"""vLLM-Omni's spellings, in flags, `--config` files and stage files. No process is started."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.catalog.model import open_model
from impasto.cli.engine_flags import engine_settings
from impasto.cli.http_flags import http_options
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.errors import ConfigError


def configured(*words):
    args = parse(["serve", *map(str, words)])
    return build_config(model=args.model or args.model_flag, **engine_settings(args))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.yaml"):
        (path := tmp_path / name).write_text(content)
        return str(path)

    return save


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--gpu_memory_utilization=0.5 -tp 2", dict(gpu_memory_utilization=0.5, tensor_parallel_size=2)),
        ("-q FP8", dict(quantization="fp8")),
        ('--diffusion-quantization-config {"method":"int8"}', dict(quantization="int8")),
        ('--diffusion-offload-config {"mode":"layer","components":["dit"]}', dict(enable_layerwise_offload=True)),
        ("--diffusion_offload_config.mode module", dict(enable_cpu_offload=True)),
        ("--worker-backend ray --ray-address auto", dict(distributed_executor_backend="ray", ray_address="auto")),
        ("--worker-backend multi_process --omni-dp-size-local 2", dict(num_replicas=2)),
        ("--init-timeout 900", dict(startup_timeout=900)),
        ("--init-timeout 900 --stage-init-timeout 500", dict(startup_timeout=500)),
        ('--max-num-seqs 2 --stage-overrides {"0":{"max_batch_size":3}}', dict(max_num_seqs=3)),
        ("--diffusion-attention-backend sdpa", dict(diffusion_attention_backend="TORCH_SDPA")),
        (
            "--flow-shift 5 --default-sampling-params.0.num_inference_steps=3",
            dict(default_sampling_params=dict(flow_shift="5", num_inference_steps=3)),
        ),
        ("--vae-use-slicing --init-sleep-seconds 20 --no-guardrails --api-server-count 1", {}),
    ],
)
def test_upstreams_flags_become_our_settings(line, settings):
    assert configured(*line.split()).model_dump() == build_config(**settings).model_dump()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--headless", "--headless is not a supported flag; for several machines"),
        ("-oma host", "-oma is not a supported flag; for several machines"),
        ("--dlo-anything 1", "use --enable-layerwise-offload"),
        ("--vae-use-slicng", "did you mean '--vae-use-slicing'"),
        ("--api-server-count 4", "can only be 1"),
        ('-q int8 --diffusion-quantization-config {"method":"fp8"}', "quantization is given twice"),
        ('--diffusion-quantization-config {"method":"fp8","ignored_layers":[]}', "ignored_layers"),
        ('--diffusion-offload-config {"mode":"disk"}', "module or layer"),
        ("--diffusion-offload-config {mode", "must be a JSON object"),
        ('--default-sampling-params {"1":{}}', "the only stage is 0"),
        ("--default-sampling-params.seed", "needs a value"),
        ("--api-key secret mistyped-folder", "after --api-key may be one more value or the model"),
    ],
)
def test_a_flag_that_cannot_apply_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        configured(*line.split())


def test_the_model_class_is_checked():
    assert open_model(configured("--model-class-name", "QwenImagePipeline")).family.name == "Qwen-Image"
    with pytest.raises(ConfigError, match="the checkpoint is a 'QwenImagePipeline'"):
        open_model(configured("--model-class-name", "FluxPipeline"))


@given(
    st.permutations(["org/model", "--api-key k l", "--served-model-name x", "--omni", "--allowed-media-domains a b"])
)
def test_a_list_does_not_swallow_the_model_wherever_it_stands(parts):
    args = parse(["serve", *" ".join(parts).split()])
    assert (args.model, args.api_key, args.served_model_name) == ("org/model", ["k", "l"], ["x"])
    assert args.allowed_media_domains == ["a", "b"]


def test_flags_beat_the_config_file_which_beats_the_stage_file(saved):
    stages = saved("stages: [{max_num_seqs: 1, dtype: half, revision: 1.10, enforce_eager: true}]", "stages.yaml")
    flags = saved(
        f"model: a/b\nport: 010\napi_key: 0123\nserved-model-name: [x, y]\nmax-num-seqs: 1_000\nusp: 2\ndtype: float\n"
        f"devices: [4, 5]\nenforce-eager: no\ndeploy-config: {stages}\ndefault-sampling-params: {{0: {{seed: 3}}}}"
    )
    args = parse(["serve", "--config", flags, "--served-model-name", "z"])
    assert (args.model_flag, args.port, args.api_key, args.served_model_name) == ("a/b", 10, ["0123"], ["z"])
    config = configured("c/d", "--config", flags, "--dtype=bf16")
    assert (config.model, config.dtype, config.revision, config.max_num_seqs) == ("c/d", "bfloat16", "1.10", 1000)
    assert (config.replica_devices, config.enforce_eager) == ([(4, 5)], False)
    assert config.default_sampling_params == {"seed": "3"}


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("api-key:", "api-key has no value"),
        ("api-key: []", "api-key has no value"),
        ("api-key: {a: b}", "api-key takes a plain value"),
        ("config: other.yaml", "config cannot stand"),
        ("prot: 1", "'prot' is not a supported flag .did you mean 'port'"),
        ("port: 80,80", "port cannot be '80,80'"),
        ("ulysses_degree: 2", "'ulysses_degree' is given twice"),
        ("max-num-seqs: 0,1", "max_num_seqs: Input should be a valid integer"),
        ("enforce-eager: maybe", "enforce-eager must be true or false"),
        ("stages: []", "this is a stage file"),
    ],
)
def test_a_bad_config_file_names_the_line(second_line, message, saved):
    with pytest.raises(ConfigError, match=f"file.yaml', line 2: {message}"):
        configured("--config", saved(f"usp: 2\n{second_line}\n"))


@pytest.mark.parametrize(
    ("third_line", "message"),
    [
        ("runtime: {devices: 0,1}", "a comma ends a value"),
        ("enforce_eagre:", "'enforce_eagre' is not a supported setting .did you mean 'enforce_eager'"),
        ("engine_arg: {}", ".*did you mean 'engine_args'"),
        ("devices: 010", "devices: has an id with a leading zero"),
        ("devices: 0.1", "devices: must be device ids"),
        ("num_replicas: true", "num_replicas: Input should be a valid integer"),
        ("max_num_batched_tokens: 1,000", "max_num_batched_tokens: Input should be a valid integer"),
        ("parallel_config: {ring_degree: 1.5}", "ring_degree: Input should be a valid integer"),
        ("max_batch_size: 3", "max_num_seqs is given twice"),
        ("deploy_config: other.yaml", "stage_configs_path cannot stand here"),
        ("runtime: 4", "runtime must be a JSON object"),
        ("dtype: !!python/name:os.getcwd", "could not determine a constructor"),
    ],
)
def test_a_bad_stage_file_names_the_line(third_line, message, saved):
    with pytest.raises(ConfigError, match=f"file.yaml', line 3: {message}"):
        build_config(deploy_config=saved(f"stages:\n- max_num_seqs: 2\n  {third_line}\n"))


OLD = """
stage_args:
  - stage_id: 0
    stage_type: diffusion
    runtime: {process: true, devices: "2,3", max_batch_size: 4}
    engine_args: {model_stage: dit, dtype: half, quantization: fp8, parallel_config: {ring_degree: 2}}
    final_output: true
    final_output_type: image
    default_sampling_params: {seed: 1}
runtime: {enabled: true, defaults: {window_size: -1}, edges: []}
"""
NESTED = """
stages:
  - ring_degree: 4
    max_num_seqs: 9
    runtime: &anchor {devices: [2, 3], num_replicas: 1}
    engine_args:
      <<: *anchor
      max_batch_size: 4
      dtype: float16
      quantization_config: {method: fp8}
      default_sampling_params: {seed: 1}
      parallel_config: {world_size: 2, ring_degree: 2}
"""
FLAT = """
base_config: base.yaml
pipeline: qwen_image
async_chunk: false
dtype: float16
platforms: {npu: {stages: []}}
stages:
  - {stage_id: 0, devices: "2, 3", max_num_seqs: 4, engine_extras: {ring_degree: 2}, force_cutlass_fp8: false}
"""


@pytest.mark.parametrize("content", [OLD, NESTED, FLAT])
def test_the_three_layouts_agree(content, saved):
    saved("quantization: fp8\nstages: [{max_num_seqs: 1, default_sampling_params: {seed: 1}}]", "base.yaml")
    settings = dict(devices=[2, 3], max_num_seqs=4, dtype="float16", quantization="fp8", ring_degree=2)
    expected = build_config(**settings, default_sampling_params={"seed": "1"})
    assert build_config(deploy_config=saved(content)) == expected


def test_a_config_file_sets_the_http_options_too(saved):
    def options(content):
        return http_options(parse(["serve", "--config", saved(content)]))

    chosen = options("allowed-origins: [https://a.example]\nallow-credentials: true\nmax-body-size: 1MiB")
    assert (chosen.allowed_origins, chosen.allow_credentials) == (("https://a.example",), True)
    assert chosen.max_body_size == 2**20
    with pytest.raises(ConfigError, match="line 2: max_steps"):
        options("log-stats: true\nmax-steps: many")


def test_an_empty_config_file_starts_no_server(saved):
    with pytest.raises(ConfigError, match="has no settings"):
        configured("--config", saved("# nothing\n"))


def test_a_file_cannot_inherit_from_itself(saved):
    with pytest.raises(ConfigError, match="line 1: base_config leads back"):
        build_config(deploy_config=saved("base_config: file.yaml"))


@given(st.from_regex(r"[0-9][0-9_.:xe]{0,6}[0-9]|yes|no|True|2024-01-02", fullmatch=True))
def test_text_stays_as_written(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "text.yaml").write_text(
        f"stages:\n- revision: {text}\n  env:\n    A: {text}"
    )
    config = build_config(deploy_config=path)
    assert (config.revision, config.env, type(config.env["A"])) == (text, {"A": text}, str)
