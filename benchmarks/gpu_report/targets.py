"""The table that puts each target beside its figure."""

from collections.abc import Mapping
from statistics import median

from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.markdown import MISSING
from benchmarks.gpu_report.plan import EXACT, TARGETS, Target
from benchmarks.gpu_report.results import Record
from impasto.costs.devices import card_named

_FORMS = {"request": markdown.seconds, "step": markdown.milliseconds, "gain": markdown.times}


def targets_table(records: Mapping[str, Record]) -> str:
    heads = ["Request", "Target", "Median", "Worst", "PSNR", "Verdict"]
    return markdown.table(heads, (_row(target, records.get(target.part)) for target in TARGETS))


def _row(target: Target, record: Record | None) -> list[str]:
    form = _FORMS[target.measure]
    figures = _figures(target, record) if record else []
    if not figures:
        return [target.title, form(target.value), MISSING, MISSING, MISSING, "not measured"]
    usual = median(figures)
    worst = min(figures) if target.measure == "gain" else max(figures)
    psnr = markdown.decibels(record.timings[target.run.name].psnr)
    return [target.title, form(target.value), form(usual), form(worst), psnr, _verdict(target, record, usual)]


def _figures(target: Target, record: Record) -> list[float]:
    """One for each request at a new length, in the target's unit."""
    timing = record.timings.get(target.run.name)
    if timing is None:
        return []
    if target.measure == "request":
        return timing.at_new_lengths
    if target.measure == "step":
        return [seconds / timing.steps for seconds in timing.at_new_lengths]
    exact = record.timings.get(EXACT.name)
    pairs = zip(exact.at_new_lengths if exact else [], timing.at_new_lengths, strict=False)  # a run may be cut short
    return [slow / fast for slow, fast in pairs]


def _verdict(target: Target, record: Record, figure: float) -> str:
    if record.machine.is_rehearsal:
        return "none: a rehearsal"
    (state,) = (outcome.state for outcome in record.outcomes if outcome.name == target.run.name)
    if state != "passed":
        return f"none: {state}"
    card = card_named(record.machine.card)
    if card is None or card.name != "h100":
        return "none: not an H100 SXM"
    is_met = figure >= target.value if target.measure == "gain" else figure <= target.value
    return "met" if is_met else "**missed**"
