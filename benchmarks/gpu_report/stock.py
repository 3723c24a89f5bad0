"""Times the stock diffusers pipeline, eager and then compiled, at one prompt length: its best case."""

import time

from benchmarks.gpu_report.context import Context
from benchmarks.gpu_report.pictures import compare
from benchmarks.gpu_report.timing import Timer
from benchmarks.random_stock import RandomStock


def time_diffusers(context: Context) -> None:
    started = time.perf_counter()
    stock = RandomStock(context.subject.folder)
    loading = time.perf_counter() - started
    _time(context, stock, context.run.name, loading)
    stock.compile()
    _time(context, stock, f"{context.run.name}, compiled", loading)


def _time(context: Context, stock: RandomStock, name: str, loading: float) -> None:
    timing = context.new_timing(name)
    timer = Timer(stock.generate, context.workload, timing, context.save)
    timing.ready_seconds = loading + timer.warm_up()
    compare(context, timing, timer.at_seen_length())
    timer.with_few_steps()
