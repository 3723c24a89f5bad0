"""What `impasto plan` prints, and whether the commands in it work."""

import json
import re
import shlex
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from impasto.bench.load import plan_load
from impasto.bench.sweep import plan_point
from impasto.catalog.model import open_model
from impasto.cli.engine_flags import engine_settings
from impasto.cli.main import parse
from impasto.cli.plan import _LEGEND
from impasto.cli.sweep import _grid
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.errors import ConfigError
from impasto.plan.census import Workload
from impasto.plan.layout import _METHODS, describe, figure
from impasto.plan.ranking import GOALS
from tests.support.server import impasto


def printed(line, billions=8, model="demo"):
    """The output for a usual transformer of this size, which takes no time to count."""
    args = parse(["plan", str(model), *shlex.split(line)])
    census = Census.guess(billions * 10**9, item_bytes=2)
    with patch("impasto.plan.launch.take_census", return_value=census), redirect_stdout(StringIO()) as shown:
        args.run(args)
    return shown.getvalue()


def rows(output):
    """The layout of each row of the table."""
    table = output.partition("  Layout\n")[2].partition("\n\n")[0]
    return [re.sub(r"^[\s\d.%]+", "", line) for line in table.splitlines()]


def sweep_words(output):
    command = output[output.index("impasto bench sweep") :].partition("\n\n")[0]
    return shlex.split(command.replace("\\\n", ""))[1:]


def served_config(output):
    return build_config(**engine_settings(parse(shlex.split(output.splitlines()[-1])[1:])))


def assert_sweep_serves_the_rows(output):
    """Follows each layout through the sweep's parser, to the command of the server that it would start."""
    args = parse(sweep_words(output))
    plan_load(args)
    points = [plan_point(*run) for run in _grid(args)]
    served = [build_config(**engine_settings(parse(["serve", *point.words]))) for point in points]
    for row, point, config in zip(rows(output), points, served, strict=True):
        values = config.model_dump(exclude_defaults=True) | vars(config.parallel_config)
        shown = {name: value for name, value in values.items() if value is True or value not in (False, 1, None)}
        shown |= {name: ",".join(map(str, shown[name])) for name in shown if name.endswith("_devices")}
        assert describe(shown) == row.removesuffix("  (baseline)")
        assert point.devices == config.device_count
    assert served[0] == served_config(output)
    return served


def test_the_baseline_and_the_marks_show_whatever_top_is():
    output = printed("--gpus 2 --gpu h100 --size 1024x1024 --goal latency --top 1")
    assert [row.split(",")[0] for row in rows(output)] == ["CFG 2*", "replicas 2*  (baseline)"]
    assert "* Never run on GPUs" in output
    assert_sweep_serves_the_rows(output)


def test_what_has_run_on_a_gpu_has_no_mark():
    assert "*" not in printed("--gpu h100")
    assert describe(dict(quantization="fp8", enable_cpu_offload=True)) == "quantization fp8*, offload"


def test_a_baseline_that_does_not_fit_shows_its_memory():
    output = printed("--gpus 2 --gpu h100 --top 1", billions=25)
    needed, room = re.search(r"baseline, do not fit: they would need (\S+) GiB .* of which (\S+) GiB", output).groups()
    assert float(needed) > 2 * 25e9 * 2 / 2**30 * 0.95 and room == "71.1"
    assert "(baseline)" not in output


@pytest.mark.parametrize(
    "question", ["--gpus 2 --goal latency", pytest.param("--rate 1/h --deadline 900", marks=pytest.mark.slow)]
)
def test_replicas_with_offload_show_where_plain_ones_do_not_fit(question):
    output = printed(f"{question} --gpu h100 --size 1024x1024 --top 1", billions=25)
    assert re.fullmatch(r"(replicas 2\*, )?(layer )?offload", rows(output)[-1])
    assert "GiB of weights in the host's memory" in " ".join(output.split())


def assert_serves_the_planned_request(flags, model="demo"):
    output = printed(f"--gpu h100 {flags}", billions=1, model=model)
    (config,) = assert_sweep_serves_the_rows(output)
    by_default = Workload.of(open_model(build_config(model=model), weights=False), config, {})
    assert output.splitlines()[0].endswith(by_default.describe())
    return config.default_sampling_params


def test_the_server_defaults_to_the_planned_request():
    assert assert_serves_the_planned_request("") == {}
    defaults = assert_serves_the_planned_request("--size 96x64 --steps 3 --cfg-scale 1")
    assert defaults == dict(width=96, height=64, num_inference_steps=3, true_cfg_scale=1)


@pytest.mark.parametrize("text", ['it\'s "$HOME"; a\nblur \\', "12"])
def test_a_negative_prompt_stays_text(text):
    defaults = assert_serves_the_planned_request(f"--cfg-scale 2.5 --negative-prompt {shlex.quote(text)}")
    assert defaults == dict(true_cfg_scale=2.5, negative_prompt=text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("wan21", "--size 96x64 --frames 10 --steps 3 --guidance-scale 1"),
        ("wan21-i2v", "--size 64x96 --frames 5"),
        ("qwen-edit-2511", "--size 64x96 --steps 3 --cfg-scale 1"),
        ("flux1", "--size 96x64 --guidance-scale 2.5"),
    ],
)
def test_other_families_default_to_the_planned_request(family, flags, checkpoint):
    assert assert_serves_the_planned_request(flags, checkpoint(family))


@pytest.mark.slow
def test_more_than_a_machine_is_held_against_fewer_gpus_and_separate_servers():
    def plan(question):
        return " ".join(printed(f"{question} --gpu h100 --size 1024x1024 --steps 50 --top 1").split())

    def first_row(question):
        return [float(word) for word in plan(question).partition(" Layout ")[2].split()[1:3]]

    count, latency = re.search(r"better: --gpus (\d+) gives (\S+) s", plan("--gpus 11 --goal latency")).groups()
    assert float(latency) == first_row(f"--gpus {count} --goal latency")[0]
    total = re.search(r"2 x 8 GPUs and 1 x 3 give (\S+) requests", plan("--gpus 19"))[1]
    assert float(total) == pytest.approx(2 * first_row("--gpus 8")[1] + first_row("--gpus 3")[1], rel=0.01)
    assert not re.search("Fewer GPUs|Separate", plan("--gpus 8"))


def test_the_utilization_that_a_refusal_names_is_enough():
    with pytest.raises(ConfigError) as refusal:
        printed("--gpu h100 --gpu-memory-utilization 0.01")
    needed, usable, enough = re.search(
        r"needs (\S+) GiB .* and (\S+) GiB .*-utilization (\S+),", str(refusal.value)
    ).groups()
    assert float(needed) > float(usable) == 0.79
    assert rows(printed(f"--gpu h100 --gpu-memory-utilization {enough}"))


def test_a_refusal_for_cpu_cores_says_how_to_name_a_card():
    with pytest.raises(ConfigError, match=r"no layout fits 1 x cpu.*--gpu h100"):
        printed("--gpu cpu --gpu-memory 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "requests", "duration"), [("1/s", 200, "3 minutes"), ("1/min", 60, "60 minutes"), ("2/h", 20, "10 hours")]
)
def test_a_sweep_at_a_low_rate_is_short_and_says_how_long_it_takes(rate, requests, duration):
    output = printed(f"--gpu h100 --rate {rate} --deadline 900 --top 1", billions=1)
    assert parse(sweep_words(output)).num_prompts == requests and f"(about {duration}," in output


def test_figures_keep_three_significant_digits():
    numbers = (0.000123456, 0.0666, 0.9996, 5.5, 87.04, 12345.6)
    assert list(map(figure, numbers)) == ["0.000123", "0.0666", "1.00", "5.50", "87.0", "12346"]


def test_the_help_explains_every_word_of_a_layout():
    for words in _METHODS.values():
        assert f"\n  {words.removesuffix(' {}')} " in _LEGEND


@pytest.mark.slow
def test_a_capacity_plan_has_its_assumptions_and_a_sweep_at_its_rate():
    output = printed("--gpu h100 --size 1024x1024 --rate 30/min --deadline 60 --top 1")
    (config,) = assert_sweep_serves_the_rows(output)
    assert f"It needs {config.device_count} x h100" in output and "Poisson" in output
    args = parse(sweep_words(output))
    assert (args.request_rate, {sample.slo_ms for sample in plan_load(args)[0]}) == (0.5, {60_000})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"--rate={rate} --deadline 9", "--rate must be positive") for rate in ("0", "-1/s", "nan", "inf", "1e-320")),
        *((f"--rate={rate} --deadline 9", "such as 2/s") for rate in ("", "fast", "2/day", "2/")),
        *((f"--rate 1 --deadline={seconds}", "--deadline must be a positive") for seconds in ("0", "-1", "nan", "inf")),
        ("--rate 1", "go together"),
        ("--deadline 1", "go together"),
        ("--rate 1 --deadline 9 --gpus 4", "--gpus cannot apply with --rate"),
        ("--rate 1 --deadline 9 --goal both", "--goal cannot apply with --rate"),
        ("--rate 1 --deadline 9 --encoder-devices 0", "--encoder-devices cannot apply with --rate"),
    ],
)
def test_nonsense_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        printed(line)


_FOR_SOME_GPUS = st.builds("--gpus {} --goal {}".format, st.integers(1, 24), st.sampled_from(GOALS))
_FOR_A_RATE = st.builds("--rate {} --deadline 900".format, st.sampled_from(["1/h", "1/min", "1/s", "100/s"]))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    question=_FOR_SOME_GPUS | _FOR_A_RATE, card=st.sampled_from(["h100", "l40s", "4090"]), billions=st.integers(1, 30)
)
@example(question="--gpus 6 --encoder-devices 4,5 --decoder-devices 5 --dtype float16", card="h100", billions=25)
@example(question="--gpus 2 --top 40", card="h100", billions=8)  # with HSDP and elastic replicas
@example(question="--gpus 1", card="4090", billions=30)  # with offload and quantization
@example(question="--rate 100 --deadline 900", card="h100", billions=25)  # with a pool of several devices
def test_a_sweep_takes_every_layout_that_is_listed(question, card, billions):
    assert_sweep_serves_the_rows(printed(f"{question} --gpu {card} --size 1024x1024", billions))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), [("wan21", "t2v"), ("wan21-i2v", "i2v"), ("qwen-edit-2511", "i2i")])
def test_a_sweep_sends_the_kind_of_request_that_was_planned(family, task, checkpoint):
    output = printed("--gpu h100 --size 64x96 --steps 3", billions=1, model=checkpoint(family))
    args = parse(sweep_words(output))
    assert (args.task, args.width, args.height, args.num_inference_steps) == (task, 64, 96, 3)


@pytest.mark.slow
def test_a_printed_sweep_runs(tmp_path):
    request = ["--size=32x32", "--steps=2", "--cfg-scale=2", "--negative-prompt=it's $HOME; a blur"]
    output = impasto("plan", "demo", "--gpus=3", "--gpu=cpu", "--encoder-devices=1,2", *request).stdout
    result = impasto(*sweep_words(output), "--output-file=rows.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    assert (row["num_devices"], row["completed_requests"]) == (3, 8)
