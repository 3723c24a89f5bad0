"""`python -m impasto.worker FD`, where FD is this worker's end of a socket pair to the engine."""

import gc
import logging
import os
import sys
from pathlib import Path

from impasto.errors import ImpastoError, as_failure
from impasto.logs import configure_logging
from impasto.messages import Fatal
from impasto.worker.channel import Channel

logger = logging.getLogger("impasto.worker")


def _set_environment() -> None:
    """Defaults that the libraries read as they are imported."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "impasto"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "compiled"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a handful of kernels does not repay a pool of processes
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # OpenMP's threads spin for milliseconds at each barrier, which starves any that must share a core.
        **({} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "10000"}),
        "TOKENIZERS_PARALLELISM": "false",
        "DIFFUSERS_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def main() -> None:
    configure_logging()
    _set_environment()
    channel = Channel(int(sys.argv[1]))
    gc.disable()  # until the libraries are imported, which it would slow by a third
    try:
        from impasto.worker.startup import start  # slow, so the channel is already watching for the engine's end

        runner, ready = start(channel.receive())
        channel.send(ready)
        while True:
            channel.send(runner.execute(channel.receive()))
    except ImpastoError as error:
        channel.send(Fatal(error))
    except Exception as error:
        logger.exception("A worker failed")
        channel.send(Fatal(as_failure(error)))
    channel.wait_for_end()  # leaving now would fail the other ranks too, and hide the cause among their errors


main()
