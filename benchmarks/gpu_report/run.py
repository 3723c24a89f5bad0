"""The process of one run: `python -m benchmarks.gpu_report.run OUTPUT SCRATCH PART INDEX`."""

import pkgutil
import sys
from pathlib import Path

from benchmarks.gpu_report.context import Context

# By name, since a client of the server should not wait for the libraries that diffusers needs.
_KINDS = {
    "server": "serving:time_server",
    "lora-and-sleep": "features:check_lora_and_sleep",
    "diffusers": "stock:time_diffusers",
    "tests": "gpu_tests:run_tests",
}


def main() -> None:
    output, scratch, part, index = sys.argv[1:]
    context = Context(Path(output), Path(scratch), part, int(index))
    try:
        pkgutil.resolve_name(f"benchmarks.gpu_report.{_KINDS[context.run.kind]}")(context)
    except Exception as error:
        context.outcome.reason = f"{type(error).__name__}: {error}"
        raise
    finally:
        context.save()


if __name__ == "__main__":
    main()
