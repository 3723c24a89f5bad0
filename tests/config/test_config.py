import logging

import pytest
import torch

from impasto import DiffusionParallelConfig
from impasto.config.build import build_config
from impasto.errors import ConfigError
from tests.support.stage_files import FOUR_PAIRS, FOUR_SINGLES


@pytest.fixture
def from_file(tmp_path):
    def read(content, **flags):
        path = tmp_path / "stages.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return build_config(stage_configs_path=path, **flags)

    return read


def test_single_device_replicas(from_file):
    config = from_file(FOUR_SINGLES)
    assert (config.model, config.replica_devices) == ("Qwen/Qwen-Image", [(0,), (1,), (2,), (3,)])


def test_world_size_alone_cuts_contiguous_chunks_and_logs_the_layout(from_file, caplog):
    with caplog.at_level(logging.INFO, "impasto"):
        config = from_file(FOUR_PAIRS)
    assert config.replica_devices == [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert "cfg_parallel_size=2" in caplog.text


def test_flags_beat_the_file(from_file):
    config = from_file(FOUR_PAIRS, model="mine", ulysses_degree="2", num_replicas=1, devices="5,3")
    assert (config.model, config.replica_devices) == ("mine", [(5, 3)])
    assert config.parallel_config == DiffusionParallelConfig(ulysses_degree=2)


@pytest.mark.parametrize("devices", ["0,1,2,3,4,5,6", "0,1,2,3,4,5,6,7,8"])
def test_the_device_count_must_be_exact(devices, from_file):
    with pytest.raises(ConfigError, match=r"devices lists [79], but num_replicas 4 x 2 per replica needs exactly 8"):
        from_file(FOUR_PAIRS, devices=devices)


@pytest.mark.parametrize(
    "content",
    [
        FOUR_SINGLES.replace("\n", "\r\n"),
        FOUR_SINGLES.encode("utf-8-sig"),
        FOUR_SINGLES.encode("utf-16"),
        FOUR_SINGLES.replace('"0,1,2,3"', "0, 1, 2, 3"),
        FOUR_SINGLES.replace('"0,1,2,3"', '[0, "1", 2, 3]'),
        FOUR_SINGLES.replace("replicas: 4", 'replicas: "4"').replace("size: 1", 'size: "1"'),
        FOUR_SINGLES.replace("stages:", "stage_args:") + "    final_output: true\n",
        "stages:\n- {stage_id: 0, devices: '0,1,2,3', num_replicas: 4, model: Qwen/Qwen-Image}",
    ],
)
def test_files_as_people_save_them(content, from_file):
    assert from_file(content) == from_file(FOUR_SINGLES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "exactly one stage"),
        ("- a list", "key: value"),
        (b"stages: \xff\xfe\xfd", "not UTF-8"),
        (FOUR_SINGLES.replace("    runtime:", "\truntime:"), "line 4"),
        (FOUR_SINGLES.replace("diffusion", "llm"), "stage_type must be 'diffusion'"),
        (FOUR_SINGLES.replace("num_replicas", "num_replica"), "did you mean 'num_replicas'"),
        (FOUR_SINGLES.replace("world_size", "ulyses_degree"), "did you mean 'ulysses_degree'"),
        (
            FOUR_SINGLES.replace("replicas: 4", "replicas: 4\n      num_replicas: 2"),
            "line 7: 'num_replicas' is given twice",
        ),
        (FOUR_SINGLES.replace("0,1,2,3", "0,1,1,3"), "names a device twice"),
        (FOUR_SINGLES.replace("0,1,2,3", "0-3"), "device ids such as"),
        (FOUR_SINGLES.replace("size: 1", "size: 0"), "world_size must be a positive"),
        (FOUR_PAIRS + "        ulysses_degree: 4\n", "world_size is 2, but ulysses_degree=4 uses 4"),
    ],
)
def test_a_bad_file_names_its_fault(content, message, from_file):
    with pytest.raises(ConfigError, match=message):
        from_file(content)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (dict(use_hsdp=True), "needs hsdp_shard_size, such as hsdp_shard_size=2"),
        (dict(use_hsdp=True, tensor_parallel_size=2), "tensor_parallel_size=2: both shard.*ulysses_degree=2 instead"),
        (dict(use_hsdp=True, ulysses_degree=4, hsdp_shard_size=3), "3 x .* 1 must equal the 4 devices.*4 x 1 or 2 x 2"),
        (dict(use_hsdp=True, ulysses_degree=4, hsdp_replicate_size=3), "must equal the 4 devices"),
        (dict(use_hsdp=True, hsdp_shard_size=0), "positive, or -1"),
        (dict(hsdp_shard_size=2), "need use_hsdp"),
        (dict(ring_degree=2, vae_patch_parallel_size=4), "they use 2. Lower it to 2.*ulysses_degree=2"),
        (dict(ring_degree=4, text_encoder_tp_size=3), "must divide the 4 devices.*1 or 2 or 4"),
        (dict(sequence_parallel_size=3, ring_degree=2), "is 3, but ulysses_degree 1 x ring_degree 2 is 2"),
        (dict(allgather_degree=2, ulysses_degree=2), "excludes"),
        (dict(pipeline_parallel_size=2), "tensor_parallel_size=2 saves"),
        (dict(data_parallel_size=2, use_hsdp=True), "hsdp_shard_size=2 share out the pictures too"),
        (dict(ring_degree=0), "ring_degree"),
    ],
)
def test_a_layout_that_cannot_work_names_its_numbers_and_what_would(layout, message):
    with pytest.raises(ConfigError, match=message):
        build_config(**layout)


@pytest.mark.parametrize(
    ("layout", "world_size", "shards"),
    [
        (dict(hsdp_shard_size=4), 4, 4),
        (dict(hsdp_shard_size=2, hsdp_replicate_size=3), 6, 2),
        (dict(ulysses_degree=4), 4, 4),
        (dict(ulysses_degree=2, ring_degree=2, cfg_parallel_size=2, hsdp_replicate_size=2), 8, 4),
    ],
)
def test_hsdp_stands_alone_or_lies_over_the_other_degrees(layout, world_size, shards):
    config = DiffusionParallelConfig(use_hsdp=True, **layout)
    assert (config.world_size, config.hsdp_shard_size) == (world_size, shards)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml.*No such file"):
        build_config(deploy_config=tmp_path / "absent.yaml")


def test_keywords_as_scripts_pass_them():
    layout = DiffusionParallelConfig(ulysses_degree=2, ring_degree=None, sequence_parallel_size=None)
    config = build_config(parallel_config=layout, dtype=torch.bfloat16, mode="text-to-image", cache_backend=None)
    assert (
        config
        == build_config(ulysses_degree=2, dtype="bf16")
        == build_config(parallel_config={"sequence_parallel_size": 2}, dtype="bfloat16")
    )
    assert (config.model, config.replica_devices) == ("demo", [(0, 1)])


def test_a_nested_parallel_config_adds_to_the_flat_one(tmp_path):
    stage = "{parallel_config: {ulysses_degree: 2}, engine_args: {parallel_config: {ring_degree: 2}}}"
    (path := tmp_path / "stages.yaml").write_text(f"stages: [{stage}]")
    assert build_config(stage_configs_path=path).parallel_config.world_size == 4


@pytest.mark.parametrize("asked", [False, True])
def test_the_cache_summary_that_upstreams_scripts_always_pass_is_accepted(asked):
    assert build_config(enable_cache_dit_summary=asked) == build_config()


def test_two_names_for_the_caches_threshold_are_named():
    with pytest.raises(ConfigError, match="rel_l1_thresh and residual_diff_threshold are one setting"):
        build_config(cache_backend="cache_dit", cache_config=dict(rel_l1_thresh=0.2, residual_diff_threshold=0.24))
