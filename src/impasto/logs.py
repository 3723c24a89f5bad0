"""The log of the command and its workers: its level, its format and its file."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import WatchedFileHandler
from pathlib import Path

from impasto.errors import ConfigError
from impasto.tracing.formats import JsonFormatter, JsonStderr, TextFormatter

LEVELS = ("debug", "info", "warning", "error", "critical")
FORMATS = ("text", "json")
# The server hands its flags to its workers in these.
LEVEL_VARIABLE = "IMPASTO_LOG_LEVEL"
FORMAT_VARIABLE = "IMPASTO_LOG_FORMAT"
FILE_VARIABLE = "IMPASTO_WORKER_LOG_FILE"

phase_logger = logging.getLogger("impasto.startup")


class _FileHandler(WatchedFileHandler):
    """Appends to a file, and follows its rotation."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # its folder is gone, which must not fail the code that logs
            self.handleError(record)


def configure_logging(file: Path | None = None, level: int = logging.INFO, form: str | None = None) -> None:
    """Sends the log to standard error, and to the file. The format is `form`, or else the environment's."""
    is_json = (form or format_from_environment()) == "json"
    console = sys.stderr.stream if isinstance(sys.stderr, JsonStderr) else sys.stderr
    handlers: list[logging.Handler] = [logging.StreamHandler(console)]
    try:
        handlers += [_FileHandler(file.expanduser(), encoding="utf-8", errors="backslashreplace")] if file else []
    except OSError as error:
        raise ConfigError(f"cannot write the log file: {error}") from None
    for handler in handlers:
        handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=handlers)  # libraries say too much below that
    logging.getLogger("impasto").setLevel(level)
    logging.captureWarnings(True)
    if is_json:
        sys.stderr = JsonStderr(console)
    # Where torchao is installed, the model libraries import it, and torch warns of its code at every start.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant()" not in record.getMessage())
    # The same goes for bitsandbytes, which on some CPUs looks for an optional kernel of its own as it is imported.
    for name in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
        logging.getLogger(name).addFilter(lambda record: "quantization-bitsandbytes" not in record.getMessage())
    # With CUDA's toolkit and no GPU, compiling warns. The line for each ready replica names its device.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))


def level_from_environment(default: int) -> int:
    name = _choice(LEVEL_VARIABLE, LEVELS) or _choice("VLLM_LOGGING_LEVEL", (*LEVELS, "warn", "fatal"))
    return level_named(name) if name else default


def format_from_environment() -> str:
    return _choice(FORMAT_VARIABLE, FORMATS) or "text"


def level_named(name: str) -> int:
    return logging.getLevelNamesMapping()[name.upper()]


def _choice(variable: str, choices: tuple[str, ...]) -> str | None:
    value = os.environ.get(variable, "").lower()
    if value and value not in choices:
        raise ConfigError(f"{variable} must be one of {', '.join(choices)} (got {value!r:.60})")
    return value or None


@contextmanager
def startup_phase(phase: str, who: str) -> Iterator[None]:
    """Logs how long a phase of a worker's start took."""
    began = time.monotonic()
    yield
    seconds = time.monotonic() - began
    fields = {"phase": phase, "seconds": seconds, "worker": who}
    phase_logger.info("Start-up of %s: %s took %.2f s", who, phase, seconds, extra={"summary": fields})
