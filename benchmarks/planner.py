"""Holds the planner's predictions against the peers' published GPU timings, and against our own on two CPU ranks."""

import argparse
import re
import tempfile
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from math import log
from pathlib import Path
from statistics import median
from typing import Any

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.costs.model import Efficiency
from impasto.plan.census import Workload
from impasto.plan.hardware import find_device
from impasto.plan.predict import Forecast
from impasto.worker.census import count
from tests.support import checkpoints
from tests.support.released import write_released

PAGE = Path(__file__).parent.parent / "docs/performance.md"
_GUIDED = dict(negative_prompt=" ", true_cfg_scale=4)
_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "FLUX.1-dev": ("flux1", dict(num_inference_steps=28)),
    "Qwen-Image 2048": ("qwen-image", dict(_GUIDED, width=2048, height=2048)),
    "Qwen-Image 1024": ("qwen-image", dict(_GUIDED, width=1024, height=1024)),
    "Z-Image-Turbo": ("z-image", dict(num_inference_steps=9, guidance_scale=0)),
    "Wan": ("wan21", {}),  # stands in for Wan2.2-5B: the ratio of replicas does not depend on the model
    "single": ("qwen-image-bench", dict(_GUIDED, width=512, height=512, num_inference_steps=4)),
}
_CPU_ROWS = {
    "Ulysses 2": "ulysses_degree",
    "Ring 2": "ring_degree",
    "CFG parallel 2": "cfg_parallel_size",
    "Tensor parallel 2": "tensor_parallel_size",
    "The limit": "num_replicas",
}
Cases = dict[str, tuple[Census, Workload]]


@dataclass(frozen=True)
class Figure:
    """One measurement, and the run that it was taken from."""

    request: str
    gpu: str
    value: float  # seconds for each request; or, as a ratio, the speed-up over one device
    layout: dict[str, Any] = field(default_factory=dict)
    compiled: bool = False  # taken as eager unless its source says otherwise
    is_ratio: bool = False

    def predict(self, cases: Cases, rates: Efficiency) -> float:
        def seconds(layout: dict[str, Any]) -> float:
            config = build_config(enforce_eager=not self.compiled, **layout)
            return 1 / Forecast(*cases[self.request], find_device(self.gpu, 1), config, rates).throughput

        return seconds({}) / seconds(self.layout) if self.is_ratio else seconds(self.layout)


FITTED = [
    Figure("FLUX.1-dev", "h100", 6.71),  # xDiT
    Figure("FLUX.1-dev", "h100", 4.30, compiled=True),
    Figure("FLUX.1-dev", "h100", 4.24, dict(ulysses_degree=4)),
    Figure("FLUX.1-dev", "h100", 1.63, dict(ulysses_degree=4), compiled=True),
    Figure("Qwen-Image 2048", "h800", 112.5),  # vLLM-Omni
    *(
        Figure("Qwen-Image 2048", "h800", 112.5 / x, dict(ulysses_degree=n))
        for n, x in [(2, 1.73), (4, 2.84), (8, 3.65)]
    ),
]
HELD_OUT = [
    Figure("FLUX.1-dev", "h200", 5.58),  # SGLang
    Figure("FLUX.1-dev", "h200", 3.50, compiled=True),
    Figure("Qwen-Image 1024", "a100", 45.2),  # the rest are vLLM-Omni's
    Figure("Qwen-Image 1024", "a100", 45.2 / 1.51, dict(ring_degree=2)),
    Figure("Qwen-Image 1024", "a100", 45.2 / 1.94, dict(ring_degree=4)),
    Figure("Qwen-Image 1024", "a100", 45.2 / 1.87, dict(ulysses_degree=2, ring_degree=2)),
    # Its card is not stated, so only the ratios count, and an A100 is assumed.
    Figure("Z-Image-Turbo", "a100", 4.27 / 2.79, dict(tensor_parallel_size=2), is_ratio=True),
    Figure("Z-Image-Turbo", "a100", 4.27 / 2.25, dict(ulysses_degree=2, ring_degree=2), is_ratio=True),
    Figure("Wan", "a800", 1.95, dict(num_replicas=2), is_ratio=True),
    Figure("Wan", "a800", 3.83, dict(num_replicas=4), is_ratio=True),
]


def cpu_figures(page: str) -> list[Figure]:
    """Our own timings, read from the performance page: one rank first, and then each layout of two."""
    section = page.partition("## Two ranks against one")[2].partition("\n## ")[0]

    def number(pattern: str) -> float:
        if not (match := re.search(pattern + r"([\d.]+\d)", section)):
            raise SystemExit(f"'Two ranks against one' in {PAGE.name} has nothing like {pattern!r}")
        return float(match[1])

    one = Figure("single", "cpu", number(r"One\s+rank\s+takes\s+"), compiled=True)
    figures = [one]
    for row, name in _CPU_ROWS.items():
        layout: dict[str, Any] = {name: 2} | ({} if name == "num_replicas" else dict(vae_patch_parallel_size=2))
        figures.append(replace(one, value=number(rf"\| {row}[^|]*\| "), layout=layout))
    return figures


def count_cases(root: Path) -> Cases:
    """The census and the workload of each request."""
    cases = {}
    counted = {}
    for name, (family, request) in _REQUESTS.items():
        if family not in counted:
            is_small = name == "single"
            folder = checkpoints.build(family, root)
            folder = folder if is_small else write_released(family, folder, root / f"full-{family}", shallow=False)
            model = open_model(build_config(model=folder), weights=False)
            counted[family] = model, Census(**count(model, "float32" if is_small else "bfloat16"))
        model, census = counted[family]
        cases[name] = census, Workload.of(model, build_config(), request)
    return cases


def fit(cases: Cases) -> Efficiency:
    """The rates that suit `FITTED` best: least squares of the logarithms, one rate at a time, from round numbers."""

    def loss(rates: Efficiency) -> float:
        return sum(log(figure.predict(cases, rates) / figure.value) ** 2 for figure in FITTED)

    best = Efficiency(0.7, 60, 200, 0.3, 2.5e-3)
    for factor, _, name in product((1.3, 1.1, 1.02), range(8), asdict(best)):
        trials = (replace(best, **{name: getattr(best, name) * change}) for change in (1, factor, 1 / factor))
        best = min((rates for rates in trials if max(rates.matmul_share, rates.link_share) <= 1), key=loss)
    return best


def report(title: str, figures: list[Figure], cases: Cases, rates: Efficiency) -> None:
    print(f"\n{title}\n\n| Request | Device | Layout | Measured | Predicted | Error |\n|---|---|---|--:|--:|--:|")
    errors = []
    for figure in figures:
        predicted = figure.predict(cases, rates)
        unit = "x" if figure.is_ratio else " s"
        compiled = ", compiled" if figure.compiled else ""
        errors.append(predicted / figure.value - 1)
        layout = ", ".join(f"{name.removeprefix('num_').split('_')[0]} {n}" for name, n in figure.layout.items())
        print(
            f"| {figure.request} | {figure.gpu} | {layout or 'one device'}{compiled} |"
            f" {figure.value:.2f}{unit} | {predicted:.2f}{unit} | {errors[-1]:+.0%} |"
        )
    sizes = list(map(abs, errors))
    print(f"\nMedian error {median(sizes):.0%}, worst {max(sizes):.0%};", end=" ")
    near = [size for size in sizes if size <= 0.2]
    print(f"{len(near)} of {len(sizes)} within 20%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit the rates again, and use those")
    refit = parser.parse_args().fit
    on_cpu = cpu_figures(PAGE.read_text())
    with tempfile.TemporaryDirectory() as root:
        cases = count_cases(Path(root))
    print(rates := fit(cases) if refit else Efficiency())
    report("Published figures that the rates are fitted to", FITTED, cases, rates)
    report("Published figures that are held out", HELD_OUT, cases, rates)
    report("Our own, on CPU cores; the profile's rate was set by a timing of one rank", on_cpu, cases, rates)
    gains = [replace(figure, value=on_cpu[0].value / figure.value, is_ratio=True) for figure in on_cpu[1:]]
    report("The same as speed-ups over one rank", gains, cases, rates)


if __name__ == "__main__":
    main()
