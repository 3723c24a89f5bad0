"""Holds each contender's picture against the part's first, since a wrong picture may well be a fast one."""

from pathlib import Path

import numpy as np

from benchmarks.gpu_report.context import Context
from benchmarks.gpu_report.results import Timing
from impasto.bench.check import psnr

# Shares of the difference that another prompt and seed make.
ROUNDING = 0.2  # as in `impasto check`
_UNRELATED = 0.8


def distance(picture: np.ndarray, reference: np.ndarray) -> float:
    """The mean difference, in levels."""
    return float(np.abs(picture.astype(np.int16) - reference).mean())


def keep_reference(context: Context, picture: np.ndarray, another: np.ndarray) -> None:
    """Keeps the part's first picture, with one of another prompt and seed as a yardstick."""
    apart = distance(picture, another)
    if apart == 0:  # as when values that are not finite have become black
        context.check(False, "Two prompts and seeds gave the same picture")
    else:
        np.savez(_reference_path(context), picture=picture, apart=apart)


def compare(context: Context, timing: Timing, picture: np.ndarray) -> None:
    if not _reference_path(context).exists():
        context.check(False, f"{timing.name}: the part's first run left no picture to compare with")
        return
    with np.load(_reference_path(context)) as reference:
        timing.psnr = psnr(picture, reference["picture"])
        share = distance(picture, reference["picture"]) / float(reference["apart"])
    # A lossy setting that changes nothing was not applied.
    is_right = 0 < share < _UNRELATED if context.run.is_lossy else share < ROUNDING
    context.check(is_right, f"{timing.name}: its picture differs by {share:.1%} of what another seed changes")


def _reference_path(context: Context) -> Path:
    return context.scratch / f"{context.part.name}.npz"
