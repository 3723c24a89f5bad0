"""What the fullest rank holds under each method that shards weights: `python -m benchmarks.memory`."""

import tempfile
from pathlib import Path

from tests.support.checkpoints import build
from tests.support.memory import measure_load
from tests.support.world import World

LAYOUTS = [
    (1, {}),
    *((degree, dict(tensor_parallel_size=degree)) for degree in (2, 3, 4)),
    *((degree, dict(use_hsdp=True, hsdp_shard_size=degree)) for degree in (2, 3, 4)),
]
COLUMNS = ("weights", "text_encoder", "denoiser", "peak_while_loading")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = build("qwen-image-memory", Path(scratch))
        print(f"{'MB':42}" + "".join(f"{name:>20}" for name in COLUMNS))
        for size, layout in LAYOUTS:
            world = World(size)
            loads = world.run(measure_load, folder, layout)
            world.close()
            most = [max(getattr(load, name) for load in loads) / 1e6 for name in COLUMNS]
            print(f"{layout!s:42}" + "".join(f"{figure:20.1f}" for figure in most))


if __name__ == "__main__":
    main()
