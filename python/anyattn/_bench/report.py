"""The results as tables and as plots."""

from __future__ import annotations

import math
import statistics
from pathlib import Path

from .cases import measures_memory
from .measure import Row
from .workload import H100_BYTES, H100_FLOPS, OURS

_FLOOR = "H100 floor"
FLOOR_NOTE = (
    f"The {_FLOOR} is the larger of the FLOPs at {H100_FLOPS / 1e12:g} TFLOP/s and the bytes at "
    f"{H100_BYTES / 1e12:g} TB/s, whatever card ran."
)


def rate_unit(device: str) -> tuple[str, float]:
    return ("TFLOP/s", 1e12) if device == "cuda" else ("GFLOP/s", 1e9)


def _quantity(row: Row, device: str) -> str:
    suite = row.suite
    if measures_memory(suite):
        return "MB beyond the results"
    if suite.startswith("decoding") or row.floor:
        return "us"
    return "ms" if suite.startswith("triangle") else rate_unit(device)[0]


def _figure(row: Row, name: str, device: str) -> float:
    if name not in row.seconds:
        return row.bytes_beyond_output.get(name, 0) / 1e6
    if per_second := {"ms": 1e3, "us": 1e6}.get(_quantity(row, device)):
        return per_second * row.seconds[name]
    return row.flops / row.seconds[name] / rate_unit(device)[1]


def _names(rows: list[Row]) -> list[str]:
    seen = (
        name for row in rows for name in (*row.seconds, *row.bytes_beyond_output, *row.failures)
    )
    return list(dict.fromkeys([OURS, *seen]))


def _cell(row: Row, name: str, device: str) -> str:
    if name in row.failures:
        return "out of memory" if row.failures[name] == "out of memory" else "failed"
    figure = _figure(row, name, device)
    if name in row.bytes_beyond_output:
        return f"{figure:.3f}"
    if name not in row.seconds:
        return ""
    error = f" (error {row.errors[name]:.2%})" if row.suite == "float8" else ""
    return _rounded(figure) + error


def _rounded(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:#.3g}"


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        f"| {first.ljust(widths[0])} | {' | '.join(map(str.rjust, rest, widths[1:]))} |"
        for first, *rest in [lines[0], rule, *lines[1:]]
    )


def _summary(rows: list[Row]) -> str:
    sentences = []
    ratios = {row.case: row.ratio for row in rows if row.ratio is not None}
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios.values())
        summary = f"Geometric mean of the ratio to the fastest other: {mean:.3f}"
        at_128 = [ratio for case, ratio in ratios.items() if " d128 " in case]
        if at_128 and not rows[0].floor:
            summary += f"; at D = 128: {statistics.geometric_mean(at_128):.3f}"
        sentences.append(f"{summary}; lowest: {min(ratios.values()):.3f}.")
    if multiples := [r.seconds[OURS] / r.floor for r in rows if r.floor and OURS in r.seconds]:
        sentences.append(
            f"Geometric mean of the multiple of the {_FLOOR}: "
            f"{statistics.geometric_mean(multiples):.2f}; highest: {max(multiples):.2f}."
        )
    if sentences and (failed := sum(OURS in row.failures for row in rows)):
        sentences.append(f"Left out, since {OURS} failed: {failed} of {len(rows)} cases.")
    return " ".join(sentences)


def table(suite: str, rows: list[Row], device: str) -> str:
    """Return one suite's rows as Markdown."""
    columns = {"case": [row.case + " (graph)" * row.graphed for row in rows]}
    if floors := [_rounded(1e6 * row.floor) for row in rows if row.floor]:
        columns[_FLOOR] = floors
    columns |= {name: [_cell(row, name, device) for row in rows] for name in _names(rows)}
    if any(row.ratio for row in rows):
        columns["ratio"] = [f"{row.ratio:.2f}" if row.ratio else "" for row in rows]
    lines = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    parts = [f"## {suite}, {_quantity(rows[0], device)}", _markdown(lines), _summary(rows)]
    failures = [
        f"- {name} on {row.case}: {why}" for row in rows for name, why in row.failures.items()
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(failures)]))


def plot(suites: dict[str, list[Row]], title: str, device: str, folder: Path) -> None:
    """Raises ImportError without Matplotlib. The suites with a floor get no bars."""
    if plain := {suite: rows for suite, rows in suites.items() if not rows[0].floor}:
        _plot_bars(plain, title, device, folder / "results.png")
    if sweep := suites.get("serve-queries"):
        _plot_queries(sweep, title, folder / "serve-queries.png")
    ratios = {suite: [row.ratio for row in rows if row.ratio] for suite, rows in suites.items()}
    if ratios := {suite: each for suite, each in ratios.items() if each}:
        plot_ratios(ratios, title, folder / "ratios.png")


def plot_ratios(suites: dict[str, list[float]], title: str, path: Path) -> None:
    """Draw a line of dots for each suite, one for each case."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.8, 0.28 * len(suites) + 1), layout="constrained")
    axes = figure.subplots()
    for line, ratios in enumerate(suites.values()):
        colours = ["C0" if ratio >= 1 else "C1" for ratio in ratios]
        axes.scatter(ratios, [line] * len(ratios), s=22, c=colours, alpha=0.55, linewidths=0)
    means = [f"{statistics.geometric_mean(ratios):.2f}x" for ratios in suites.values()]
    axes.set_yticks(range(len(suites)), suites)
    axes.secondary_yaxis("right").set_yticks(range(len(suites)), means)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_ylim(len(suites) - 0.5, -0.5)
    axes.set_xlabel("speed over the fastest peer's; on the right, the geometric mean")
    axes.set_title(title, fontsize="small")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def _plot_queries(rows: list[Row], title: str, path: Path) -> None:
    """Draw time against the queries, whose number ends a case's name."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    queries = [int(row.case.split()[-1]) for row in rows]
    for name in _names(rows):
        times = [1e6 * row.seconds.get(name, math.nan) for row in rows]
        axes.plot(queries, times, marker="o", markersize=3, label=name)
    floors = [1e6 * (row.floor or math.nan) for row in rows]
    axes.plot(queries, floors, linestyle="--", color="grey", label=_FLOOR)
    axes.loglog(base=2)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")
    axes.set(xlabel="queries on 32,768 keys (h32/8 d128, pages of 16)", ylabel="microseconds")
    axes.set_title(title, fontsize="small")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def _plot_bars(suites: dict[str, list[Row]], title: str, device: str, path: Path) -> None:
    """Draw a bar for each contender and case."""
    from matplotlib.figure import Figure

    heights = [len(rows) * 0.34 + 0.9 for rows in suites.values()]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(suites), squeeze=False, height_ratios=heights)
    colours = {
        n: f"C{i}" for i, n in enumerate(_names([r for rows in suites.values() for r in rows]))
    }
    for axes, (suite, rows) in zip(grid[:, 0], suites.items(), strict=True):
        names = _names(rows)
        for index, name in enumerate(names):
            places = [i + 0.8 * ((index + 0.5) / len(names) - 0.5) for i in range(len(rows))]
            sizes = [_figure(row, name, device) for row in rows]
            axes.barh(places, sizes, 0.8 / len(names), label=name, color=colours[name])
        axes.set_yticks(range(len(rows)), [row.case for row in rows])
        if _quantity(rows[0], device) in ("ms", "us"):
            axes.set_xscale("log")
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xlabel(f"{suite}, {_quantity(rows[0], device)}")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)
