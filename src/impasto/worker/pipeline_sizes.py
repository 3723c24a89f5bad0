"""Holds a stock pipeline to the size that was asked for and to the operator's limit, whatever it makes of them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from impasto.catalog.pipeline import PipelineSettings
from impasto.errors import RequestError

# A pipeline may round a side to its grid: by less than this many pixels, or this share of the side.
_ROUNDING_PIXELS = 64
_ROUNDING_SHARE = 1 / 8
_WIDEST_TOKEN = 32  # in pixels. Of a shorter side, a pipeline may be left with no latents


@dataclass(frozen=True)
class SizeGuard:
    """The sizes that one call may make."""

    settings: PipelineSettings
    max_pixels: int | None
    bins_sizes: bool  # it works at the nearest size that it was trained on, and may scale the result back

    @property
    def is_tiny(self) -> bool:
        return any(length < _WIDEST_TOKEN for length in self.settings.asked_sides.values())

    def check_planned(self, width: int, height: int) -> None:
        """Checks the size of the noise to be drawn. Some pipelines give it in latents, so it may be less."""
        self._check_limit(width, height)
        if not self.bins_sizes and any(excess > 1 for excess in self._excesses(width, height)):
            raise self._other_size(width, height)

    def check_made(self, width: int, height: int) -> None:
        self._check_limit(width, height)
        if any(abs(excess) > 1 for excess in self._excesses(width, height)):
            raise self._other_size(width, height)

    def _excesses(self, width: int, height: int) -> list[float]:
        """How far each side lies above the one asked for, in units of what rounding explains."""
        sides = dict(width=width, height=height)
        return [
            (sides[name] - asked) / max(_ROUNDING_PIXELS - 1, _ROUNDING_SHARE * asked)
            for name, asked in self.settings.asked_sides.items()
        ]

    def _check_limit(self, width: int, height: int) -> None:
        if self.max_pixels is not None and width * height > self.max_pixels:
            raise RequestError(
                f"this pipeline would work at {width}x{height}, over the limit of {self.max_pixels} pixels"
                f" (max_generated_image_size){self._hint or '; ask for a smaller size'}",
                param="size",
            )

    def _other_size(self, width: int, height: int) -> RequestError:
        asked = " and ".join(f"{name} {length}" for name, length in self.settings.asked_sides.items())
        return RequestError(
            f"this pipeline makes {width}x{height} of these settings, and not {asked}{self._hint}", param="size"
        )

    @property
    def _hint(self) -> str:
        return "; use_resolution_binning=false keeps the size" if self.bins_sizes else ""


def report_planned_sizes(pipeline: Any, report: Callable[[int, int], None]) -> None:
    """Has this instance call `report` with a width and a height before it draws its noise, and so before any step."""
    prepare = getattr(pipeline, "prepare_latents", None)
    if prepare is None:
        return
    signature = inspect.signature(prepare)

    @wraps(prepare)
    def prepare_after_report(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        if isinstance(given.get("width"), int) and isinstance(given.get("height"), int):
            report(given["width"], given["height"])
        return prepare(*arguments, **keywords)

    pipeline.prepare_latents = prepare_after_report
