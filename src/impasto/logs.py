"""The log format of the command and its workers."""

import logging


def configure_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    logging.getLogger("impasto").setLevel(level)
    # Where torchao is installed, the model libraries import it, and torch warns of its code at every start.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant()" not in record.getMessage())
