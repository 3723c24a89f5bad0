"""A sweep's rows, as a table and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from impasto.bench.sweep import Row, count_replicas

_HEADINGS = ("layout", "replicas", "devices", "requests/s", "speed-up", "mean s", "p50 s", "p99 s", "failed")
_STRONG = "#c8482b"
_FAINT = "#e9b8a5"


def measured(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.get("completed_requests")]


def table(rows: list[Row]) -> str:
    """The speed-up is over the first row that has figures."""
    lines = [list(_HEADINGS)]
    good = measured(rows)
    for row in rows:
        figures = ["-"] * 5
        if row in good:
            speed_up = row["throughput_qps"] / good[0]["throughput_qps"]
            latencies = [f"{row[f'latency_{name}']:.3f}" for name in ("mean", "p50", "p99")]
            figures = [f"{row['throughput_qps']:.3f}", f"{speed_up:.2f}x", *latencies]
        cells = [row["layout"], row["num_replicas"], row["num_devices"], *figures, row.get("failed_requests", "-")]
        lines.append([str(cell) for cell in cells])
    if any("slo_attainment_rate" in row for row in rows):
        shares = [f"{row['slo_attainment_rate']:.0%}" if row in good else "-" for row in rows]
        lines = [[*line, share] for line, share in zip(lines, ["SLO met", *shares], strict=True)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in lines)


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Horizontal bars, since layouts have no order and long names."""
    figure = Figure(figsize=(10, 1.7 + 0.6 * len(rows)), dpi=150, layout="constrained")
    throughput, latency = figure.subplots(1, 2, sharey=True)
    good = measured(rows)
    places = [place for place, row in enumerate(rows) if row in good]
    series = [
        (throughput, "throughput_qps", 0.0, 0.6, _STRONG),
        (latency, "latency_p50", -0.17, 0.32, _STRONG),
        (latency, "latency_p99", 0.17, 0.32, _FAINT),
    ]
    for axes, key, shift, thickness, colour in series:
        values = [row[key] for row in good]
        shifted = [place + shift for place in places]
        bars = axes.barh(shifted, values, thickness, color=colour, label=key.removeprefix("latency_"))
        axes.bar_label(bars, fmt="%.3g", padding=4, fontsize=9)
    throughput.set_yticks(range(len(rows)), [_label(row) for row in rows], parse_math=False)
    throughput.set_ylim(len(rows) - 0.5, -0.5)
    for axes, heading in ((throughput, "Throughput, requests a second"), (latency, "Latency, seconds")):
        axes.set_title(heading, loc="left", fontsize=11, fontweight="bold")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    latency.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    figure.suptitle(title, x=0.01, ha="left", color="#555555", parse_math=False)
    figure.savefig(path)


def _label(row: Row) -> str:
    failures = f", {row.get('failed_requests', 'all')} failed" if row["error"] else ""
    return f"{row['layout']}\n{count_replicas(row['num_replicas'])}{failures}"
