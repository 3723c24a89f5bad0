"""The adapters of `benchmarks.compare adapters`: one of rank 16 for each request."""

import re
import time
from pathlib import Path

from benchmarks.contenders import Contender, Timing
from benchmarks.workloads import Body
from tests.support.loras import random_lora, save_lora, stock_with
from tests.support.stock import Stock

COUNT = 8
RANK = 16
_ATTENTION_AND_MLP = re.compile(r"transformer_blocks\.\d+\.(attn|img_mlp|txt_mlp)\.")


def write_adapters(folder: Path, shelf: Path) -> None:
    """Each changes every attention and MLP layer of every block, for the picture and for the text."""
    pipe = Stock(folder).pipe
    for index in range(COUNT):
        weights = random_lora(pipe, seed=index, ranks=[RANK], wanted=_ATTENTION_AND_MLP.search)
        save_lora(weights, shelf / f"{index}.safetensors")


def with_adapters(server: Contender) -> Contender:
    def run(bodies: list[Body]) -> Timing:
        return server([body | {"lora": {"name": str(index % COUNT)}} for index, body in enumerate(bodies)])

    return run


def stock_with_adapters(folder: Path, shelf: Path) -> Contender:
    """For the right pictures. It loads the pipeline again for each, so its time means nothing."""

    def run(bodies: list[Body]) -> Timing:
        started = time.perf_counter()
        files = [shelf / f"{index % COUNT}.safetensors" for index in range(len(bodies))]
        pictures = [stock_with(folder, body, (file, 1.0, {})) for body, file in zip(bodies, files, strict=True)]
        return Timing(time.perf_counter() - started, 0.0, pictures)

    return run
