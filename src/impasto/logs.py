"""The log format of the command and its workers."""

import logging
from logging.handlers import WatchedFileHandler
from pathlib import Path

from impasto.errors import ConfigError


def configure_logging(file: Path | None = None, level: int = logging.INFO) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    try:
        handlers += [WatchedFileHandler(file.expanduser(), encoding="utf-8")] if file else []  # follows a rotation
    except OSError as error:
        raise ConfigError(f"cannot write the log file: {error}") from None
    line = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(format=line, datefmt="%H:%M:%S", level=logging.WARNING, handlers=handlers)
    logging.getLogger("impasto").setLevel(level)
    # Where torchao is installed, the model libraries import it, and torch warns of its code at every start.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant()" not in record.getMessage())
    # With CUDA's toolkit and no GPU, compiling warns. The line for each ready replica names its device.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
