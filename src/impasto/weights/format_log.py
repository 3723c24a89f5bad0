"""Tells the operator what becomes of a checkpoint's quantized weights."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from impasto.weights.placeholders import pieces_of

logger = logging.getLogger(__name__)


class FormatLog:
    """A log with one line for each component, format and outcome."""

    def __init__(self, dtype: torch.dtype, is_silent: bool) -> None:
        self._widened = f"are widened to {dtype}".replace("torch.", "")
        self._is_silent = is_silent
        self._logged: set[tuple[str, str, str]] = set()

    def note(self, weights: Iterable[Tensor], is_packed: bool) -> None:
        """Logs what becomes of one layer's placeholders. Only matrices count, since the rest take little memory."""
        if self._is_silent:
            return
        for piece in (piece for weight in weights for piece in pieces_of(weight)):
            is_matrix = len(piece.shape) == 2 and 1 not in piece.shape
            if not is_matrix or piece.stored is None or piece.stored.format is None:
                continue
            outcome = "stay so in memory" if is_packed and piece.stored.can_pack else self._widened
            if (line := (piece.component, piece.stored.format, outcome)) not in self._logged:
                self._logged.add(line)
                logger.info("The %s has %s weights that %s", *line)
