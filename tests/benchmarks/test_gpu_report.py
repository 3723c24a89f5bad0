"""The report's bookkeeping, with small programs in place of its runs; and one whole rehearsal."""

import argparse
import os
import subprocess
import sys
from math import inf
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.gpu_report import ROOT, processes
from benchmarks.gpu_report.context import Context
from benchmarks.gpu_report.page import write_page
from benchmarks.gpu_report.pictures import compare, keep_reference
from benchmarks.gpu_report.plan import PART_LIMIT, PARTS, TARGETS, TOTAL_LIMIT
from benchmarks.gpu_report.results import Machine, Outcome, Record, Subject, Survey, Timing, record_path
from benchmarks.gpu_report.roofline import Rates, StepWork
from benchmarks.gpu_report.serving import fallbacks_in
from benchmarks.gpu_report.subjects import write_subject
from benchmarks.gpu_report.supervisor import Supervisor
from benchmarks.gpu_report.timing import Answer, Timer, compared_request
from benchmarks.gpu_report.workloads import LENGTHS, WORKLOADS, prompt_of
from impasto.cli.engine_flags import add_engine_flags, engine_settings
from impasto.config.build import build_config
from tests.support.server import is_gone
from tests.support.text_encoders import qwen_tokenizer

H100_RATES = Rates(linear_flops=700e12, attention_flops=600e12, moved_bytes=2.7e12)
H100 = Machine(
    is_rehearsal=False,
    card="NVIDIA H100 80GB HBM3",
    cards=1,
    memory_gib=79.2,
    driver="580.1",
    torch="2.11.0",
    diffusers="0.43.0",
    commit="abc1234",
    attention_packages=dict(flash_attn_interface=True, sageattention=False),
    rates=H100_RATES,
)
SUBJECT = Subject(folder=Path("model"), work=StepWork(42e12, 6e12, 27e9), weight_bytes=20 * 2**30)  # 80 ms
REPORT = [sys.executable, "-m", "benchmarks.gpu_report"]


def save_record(folder, part, *timings, machine=H100):
    """Each timing is that of one run, in the part's order."""
    outcomes = [Outcome(name=run.name, state="passed") for run in PARTS[part].runs]
    for outcome, figures in zip(outcomes, timings, strict=False):
        outcome.timings = [Timing(name=outcome.name, **figures)]
    Record(part=part, date="today", machine=machine, subject=SUBJECT, outcomes=outcomes).save(record_path(folder, part))


def row(page, first_cell):
    line = next(line for line in page.splitlines() if line.startswith(f"| {first_cell} |"))
    return line.strip("| ").split(" | ")[1:]


# Worked out apart from this code: TFLOP, TFLOP, GB, and their milliseconds on an H100, without modulation.
@pytest.mark.parametrize(
    ("family", "linear", "attention", "moved", "milliseconds"),
    [
        ("z-image", 46.7, 8.4, 31, 93),
        pytest.param("qwen-image", 112, 25.1, 88, 235, marks=pytest.mark.slow),
        pytest.param("flux1", 59.5, 14.9, 48, 128, marks=pytest.mark.slow),
    ],
)
def test_the_roofline_follows_from_the_released_configs(family, linear, attention, moved, milliseconds, tmp_path):
    work = write_subject(family, tmp_path, is_rehearsal=False, dtype="bfloat16").work
    assert work.linear_flops / 1e12 == pytest.approx(linear, rel=0.01)
    assert work.attention_flops / 1e12 == pytest.approx(attention, rel=0.01)
    assert work.moved_bytes / 1e9 == pytest.approx(moved, rel=0.04)
    assert 1000 * work.seconds(H100_RATES) == pytest.approx(milliseconds, abs=1.5)  # a sum of three roundings


def test_the_plan_keeps_to_its_minutes_and_runs_every_target():
    assert max(part.minutes for part in PARTS.values()) * 60 < PART_LIMIT < 8 * 60
    assert sum(part.minutes for part in PARTS.values() if part.cards == 1) * 60 < TOTAL_LIMIT <= 25 * 60
    assert all(target.run in PARTS[target.part].runs for target in TARGETS)


def test_the_server_takes_every_runs_flags_and_uses_its_cards():
    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    for run in {run for part in PARTS.values() for run in part.runs if run.kind != "tests"}:
        assert build_config(**engine_settings(parser.parse_args(run.flags))).device_count == run.cards


def test_a_prompt_has_the_tokens_that_it_is_asked_for():
    tokenizer = qwen_tokenizer()
    assert len(set(LENGTHS)) == len(LENGTHS) >= max(workload.new_lengths for workload in WORKLOADS.values())
    for variant in (0, 1234, 56789):
        assert [len(tokenizer(prompt_of(length, variant)).input_ids) for length in LENGTHS] == list(LENGTHS)


@pytest.mark.parametrize("skips_steps", [False, True])
def test_the_timer_tells_a_step_from_the_rest_and_from_a_new_lengths_cost(skips_steps):
    workload = WORKLOADS["flux1"]
    requests = []

    def generate(**request):
        is_new = len(request["prompt"].split()) not in [len(each["prompt"].split()) for each in requests]
        requests.append(request)
        steps = min(request["num_inference_steps"], 12 if skips_steps else inf)
        return Answer(0.2 + 0.1 * steps + (0.4 if is_new else 0), np.array(request["seed"]), peak_gib=steps)

    timing = Timing(name="any", steps=workload.steps, skips_steps=skips_steps)
    timer = Timer(generate, workload, timing, save=lambda: None)
    timer.at_new_lengths()
    assert timer.at_seen_length() == compared_request(workload)["seed"]
    timer.with_few_steps()
    assert timing.at_new_lengths == pytest.approx([timing.at_seen_length + 0.4] * workload.new_lengths)
    assert timing.step_seconds == pytest.approx(0.1)
    assert timing.steps_run == timing.peak_gib == (12 if skips_steps else 28)
    assert len({each["prompt"] for each in requests}) == len({each["seed"] for each in requests}) == len(requests)


def test_fallbacks_are_summed_by_reason_and_none_without_their_counter():
    metrics = """# TYPE impasto:fallbacks_total counter
impasto:fallbacks_total{reason="lora",replica="0"} 2.0
impasto:fallbacks_total{reason="lora",replica="1"} 3.0
impasto:fallbacks_total{reason="overlap",replica="0"} 0.0
impasto:fallbacks_created{reason="lora",replica="0"} 1.7e9
"""
    assert dict(fallbacks_in(metrics)) == {"lora": 5}
    assert dict(fallbacks_in("impasto:queued_bytes 7.0\n")) == {}


def test_the_page_puts_each_target_beside_its_figure(tmp_path):
    ours = dict(steps=9, at_new_lengths=[1.3, 0.9, 0.8], by_steps={9: [0.85], 2: [0.15]}, peak_gib=21.5)
    stock = dict(steps=9, by_steps={9: [1.8]}, psnr=49)
    save_record(tmp_path, "z-image", ours | dict(fallbacks=dict(no_graph=3), ready_seconds=61), stock)
    exact = dict(steps=50, at_new_lengths=[12, 13, 12], fallbacks={})
    save_record(tmp_path, "qwen-image", exact, dict(steps=50, at_new_lengths=[4, 10, 5], psnr=31))
    page = write_page(tmp_path).read_text()
    assert row(page, "Z-Image, 9 steps") == ["0.920 s", "0.900 s", "1.300 s", "-", "met"]
    assert row(page, "Qwen-Image, for each of 50 guided steps")[1:] == ["240.0 ms", "260.0 ms", "-", "**missed**"]
    assert row(page, "Qwen-Image with fp8 and the step cache") == ["2.00x", "2.40x", "1.30x", "31.0 dB", "met"]
    assert row(page, "FLUX.1-dev, 28 steps")[-1] == "not measured"
    times = ["0.900 s", "1.300 s", "0.850 s", "2.00x", "100.0 ms"]
    assert row(page, "Impasto") == [*times, "80%", "21.5 GiB", "-", "61 s", "**no_graph: 3**"]
    for fact in ("1 x NVIDIA H100 80GB HBM3", "580.1", "2.11.0", "abc1234", "flash_attn_interface yes", "no guide"):
        assert fact in page
    assert "is a rehearsal" not in page


@pytest.mark.parametrize(
    ("change", "verdict"), [(dict(is_rehearsal=True), "a rehearsal"), (dict(card="NVIDIA H200"), "not an H100 SXM")]
)
def test_only_an_h100_meets_a_target(change, verdict, tmp_path):
    save_record(
        tmp_path, "z-image", dict(steps=9, at_new_lengths=[0.1], psnr=inf), machine=H100.model_copy(update=change)
    )
    save_record(tmp_path, "flux1")
    page = write_page(tmp_path).read_text()
    assert row(page, "Z-Image, 9 steps")[-2:] == ["identical", f"none: {verdict}"]
    assert ("**This is a rehearsal.**" in page) == ("is_rehearsal" in change)
    assert "For z-image:" in page
    assert "For flux1:" in page


@pytest.mark.parametrize(
    ("run", "levels", "has_passed"),
    [(2, 0, True), (2, 5, True), (2, 30, False), (1, 30, True), (1, 0, False), (1, 95, False)],
)
def test_an_exact_picture_must_be_near_and_a_lossy_one_changed_but_related(run, levels, has_passed, tmp_path):
    save_record(tmp_path, "flux1")
    black = np.zeros((4, 4, 3), np.uint8)
    keep_reference(Context(tmp_path, tmp_path, "flux1", 0), black, black + 100)
    context = Context(tmp_path, tmp_path, "flux1", run)
    compare(context, context.new_timing("any"), black + levels)
    assert [check.has_passed for check in context.outcome.checks] == [has_passed]


PRELUDE = """
import os, subprocess, sys, time
from pathlib import Path
from benchmarks.gpu_report.context import Context
output, scratch, part, index = sys.argv[1:]
context = Context(Path(output), Path(scratch), part, int(index))
context.new_timing(context.run.name).at_new_lengths.append(0.5)
context.save()
"""


def run_part(folder, part, *programs, seconds=inf):
    """Each run saves one figure, and then goes on with its program."""
    program = (sys.executable, "-u", "-c", f"{PRELUDE}exec({programs!r}[int(index)])")
    survey = Survey(machine=H100, subjects=dict.fromkeys(WORKLOADS, SUBJECT))
    record = Supervisor(folder, folder, survey, os.environ, 600, program).run_part(PARTS[part], seconds)
    return record, (folder / "report.md").read_text()


def test_a_run_that_fails_or_does_not_fit_is_named_and_the_others_go_on(tmp_path):
    save_record(tmp_path, "z-image", dict(steps=9, at_new_lengths=[0.9]))
    too_large = "sys.exit('torch.OutOfMemoryError: CUDA out of memory')"
    record, page = run_part(tmp_path, "flux1", too_large, "print('last words'); os._exit(3)", "pass")
    assert [outcome.state for outcome in record.outcomes] == ["did not fit", "failed", "passed"]
    assert not record.has_passed
    assert "**Impasto: did not fit.** The card's 79 GiB of memory ran out. The log is [flux1.log]" in page
    assert "ended with status 3" in page
    assert "last words" in page
    assert "last words" in (tmp_path / "flux1.log").read_text()
    assert row(page, "FLUX.1-dev, 28 steps")[1:] == ["0.500 s", "0.500 s", "-", "none: did not fit"]
    assert row(page, "Z-Image, 9 steps")[-1] == "met"


def test_a_part_that_needs_more_cards_says_so(tmp_path):
    record, page = run_part(tmp_path, "two-cards")
    assert not record.has_passed
    assert "The part needs 2 cards, and torch sees 1" in page


def test_a_failed_check_fails_its_run(tmp_path):
    record, page = run_part(tmp_path, "z-image", "context.check(False, 'The picture is black')", "pass")
    assert [outcome.state for outcome in record.outcomes] == ["failed", "passed"]
    assert "**Failed**. The picture is black." in page


def test_a_run_past_its_limit_keeps_its_figures_and_leaves_no_process(tmp_path, monkeypatch):
    """The limit passes once the run has started a child in a session of its own, as a server's worker is."""
    noted = tmp_path / "child"
    real_clock = processes.time.monotonic
    monkeypatch.setattr(processes.time, "monotonic", lambda: real_clock() + (1000 if noted.exists() else 0))
    hang = """
child = subprocess.Popen(['sleep', '600'], start_new_session=True)
Path(scratch, 'draft').write_text(str(child.pid))
Path(scratch, 'draft').rename(Path(scratch, 'child'))
time.sleep(600)
"""
    record, page = run_part(tmp_path, "z-image", hang, "pass", seconds=900)
    assert [outcome.state for outcome in record.outcomes] == ["timed out", "not started"]
    assert "It was stopped at its limit of 600 s" in page
    assert "No time was left" in page
    assert row(page, "Impasto")[0] == "0.500 s"
    child = int(noted.read_text())
    assert not psutil.pid_exists(child) or is_gone(psutil.Process(child))


def report(folder, *words):
    return subprocess.run([*REPORT, f"--output={folder}", *words], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_stops(tmp_path):
    done = report(tmp_path / "out")
    assert done.returncode == 2
    assert "finds no GPU" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_rehearsal_passes_every_part(tmp_path):
    done = report(tmp_path, "--rehearse")
    page = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, page
    assert "**This is a rehearsal.**" in page
    assert [row(page, part)[1] for part in PARTS] == ["passed"] * len(PARTS)
    assert [row(page, target.title)[-1] for target in TARGETS] == ["none: a rehearsal"] * len(TARGETS)
    assert "| diffusers, compiled |" in page
