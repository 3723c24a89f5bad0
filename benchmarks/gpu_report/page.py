"""Writes the page from all the results in a folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.markdown import MISSING, giga, tera
from benchmarks.gpu_report.plan import DIFFUSERS, PARTS, Part
from benchmarks.gpu_report.results import Machine, Record, Timing, log_path, record_path
from benchmarks.gpu_report.targets import targets_table
from benchmarks.gpu_report.workloads import workload_of

_REHEARSAL = """\
**This is a rehearsal.** Tiny models ran on a CPU, in float32, and a few CPU tests stood in for the GPU tests. It shows
that the report works. Its figures say nothing about any GPU or any released model."""
_TARGETS = """\
The targets are for an H100: through HTTP, at 1024x1024, in bfloat16. Each request has a prompt of a token length that
the server has not seen, and the worst may be its very first request. The verdict goes by the median.

The weights are random. That does not change the work of an exact run, but it makes the PSNR and the step cache's skip
rate, and so the last two rows, no guide to released weights."""
_LEGEND = """\
- **New length**: the median and the worst request, each with a prompt length that the server had not seen.
- **Seen length**: the median with new words at a length that it had seen. diffusers is timed only so, which is its best
  case, and without HTTP or PNG.
- **Speed**: against eager diffusers, or else the first row. It goes by the median at new lengths, where there is one.
- **Step**: what one more step adds to a request. Under the step cache, that is a step which runs.
- **Roofline**: the step's least time over its measured time, with the work shared evenly among the cards. The least
  time is for the rates that were measured without fp8, so fp8 may pass 100%.
- **Memory**: the most that torch allocated on the fullest card. In a rehearsal it is the process's resident memory.
- **PSNR**: against the picture of the table's first row.
- **Ready**: the time to load, compile and warm up. It depends on what the compile cache held. For a LoRA, it is the
  first short request, which reads the adapter.
- **Fall-backs**: how often a fast path gave way to a slower one, by the server's `/metrics`. Its log says why."""


def write_page(folder: Path) -> Path:
    paths = {name: record_path(folder, name) for name in PARTS}
    records = {name: Record.load(path) for name, path in paths.items() if path.exists()}
    page = folder / "report.md"
    page.write_text("\n\n".join(_blocks(records)) + "\n")
    return page


def _blocks(records: Mapping[str, Record]) -> Iterator[str]:
    is_rehearsal = any(record.machine.is_rehearsal for record in records.values())
    yield "# GPU report: a rehearsal on the CPU" if is_rehearsal else "# GPU report"
    if is_rehearsal:
        yield _REHEARSAL
    yield from _machines(records)
    yield "## Targets"
    yield targets_table(records)
    yield _TARGETS
    yield "## Parts"
    rows = (_summary(part, records.get(part.name)) for part in PARTS.values())
    yield markdown.table(["Part", "Cards", "Result", "Minutes", "Started"], rows)
    for record in records.values():
        yield from _section(record)
    yield "## Reading the tables"
    yield _LEGEND


def _machines(records: Mapping[str, Record]) -> Iterator[str]:
    """Parts may have been run on different machines or commits. Each is named, with its parts."""
    parts_on: dict[str, list[str]] = {}
    for record in records.values():
        parts_on.setdefault(_describe(record.machine), []).append(record.part)
    for description, parts in parts_on.items():
        if len(parts_on) > 1:
            yield f"For {', '.join(parts)}:"
        yield description


def _describe(machine: Machine) -> str:
    card = machine.card if machine.is_rehearsal else f"{machine.cards} x {machine.card}"
    packages = [f"{name} {'yes' if found else 'no'}" for name, found in machine.attention_packages.items()]
    return (
        f"- Device: {card}, {machine.memory_gib:.0f} GiB; driver: {machine.driver}\n"
        f"- torch {machine.torch}, diffusers {machine.diffusers}; Impasto at commit {machine.commit}\n"
        f"- Attention kernels that can be imported: {', '.join(packages)}"
    )


def _summary(part: Part, record: Record | None) -> list[str]:
    if record is None:
        return [part.name, str(part.cards), "not run", MISSING, MISSING]
    faults = [f"{outcome.name}: **{outcome.state}**" for outcome in record.outcomes if outcome.state != "passed"]
    minutes = sum(outcome.seconds for outcome in record.outcomes) / 60
    return [part.name, str(part.cards), "; ".join(faults) or "passed", f"{minutes:.1f}", record.date]


def _section(record: Record) -> Iterator[str]:
    family = PARTS[record.part].family
    subtitle = f": {workload_of(family, record.machine.is_rehearsal).describe()}" if family else ""
    yield f"## {record.part}{subtitle}"
    if record.timings:
        yield _timings_table(record)
        yield _roofline(record)
    if findings := list(_findings(record)):
        yield "\n".join(f"- {finding}" for finding in findings)
    log = log_path(Path(), record.part)
    for outcome in record.outcomes:
        if outcome.state != "passed":
            reason = f" {outcome.reason.rstrip('.')}." if outcome.reason else ""
            yield f"**{outcome.name}: {outcome.state}.**{reason} The log is [{log}]({log})."
        if outcome.log_tail:
            yield f"````text\n{outcome.log_tail}\n````"


def _timings_table(record: Record) -> str:
    timings = list(record.timings.values())
    baseline = record.timings.get(DIFFUSERS.name, timings[0])
    heads = ["Contender", "New length", "Worst", "Seen length", "Speed", "Step", "Roofline", "Memory", "PSNR", "Ready"]
    return markdown.table([*heads, "Fall-backs"], (_timing_row(record, timing, baseline) for timing in timings))


def _timing_row(record: Record, timing: Timing, baseline: Timing) -> list[str]:
    least = record.subject.work.seconds(record.machine.rates) / timing.cards
    speed = baseline.seconds / timing.seconds if baseline.seconds and timing.seconds else None
    return [
        timing.name,
        markdown.seconds(timing.seconds if timing.at_new_lengths else None),
        markdown.seconds(max(timing.at_new_lengths, default=None)),
        markdown.seconds(timing.at_seen_length),
        markdown.times(speed),
        markdown.milliseconds(timing.step_seconds),
        markdown.shown(least / timing.step_seconds if timing.step_seconds else None, "{:.0%}"),
        markdown.shown(timing.peak_gib, "{:.1f} GiB"),
        markdown.decibels(timing.psnr),
        markdown.shown(timing.ready_seconds, "{:.0f} s"),
        _fallbacks(timing),
    ]


def _fallbacks(timing: Timing) -> str:
    if timing.fallbacks is None:
        return MISSING
    return ", ".join(f"**{reason}: {count}**" for reason, count in timing.fallbacks.items()) or "none"


def _roofline(record: Record) -> str:
    work = record.subject.work
    rates = record.machine.rates
    return (
        f"The roofline is {markdown.milliseconds(work.seconds(rates))} a step on one device:"
        f" {tera(work.linear_flops)} TFLOP in linear layers at {tera(rates.linear_flops)} TFLOP/s,"
        f" {tera(work.attention_flops)} in attention at {tera(rates.attention_flops)},"
        f" and {giga(work.moved_bytes)} GB through memory at {giga(rates.moved_bytes)} GB/s."
    )


def _findings(record: Record) -> Iterator[str]:
    for outcome in record.outcomes:
        for check in outcome.checks:
            yield f"{'Passed' if check.has_passed else '**Failed**'}. {check.finding}."
        for timing in outcome.timings:
            if timing.skips_steps and timing.steps_run:
                yield f"By its times, the step cache ran about {timing.steps_run} of {timing.steps} steps."
