"""The results as a table and as a plot."""

from __future__ import annotations

import statistics
from pathlib import Path

from .cases import measures_memory
from .contenders import OURS
from .measure import Row


def rate_unit(device: str) -> tuple[str, float]:
    return ("TFLOP/s", 1e12) if device == "cuda" else ("GFLOP/s", 1e9)


def _quantity(suite: str, device: str) -> str:
    if measures_memory(suite):
        return "MB beyond the results"
    if suite.startswith("decoding"):
        return "us"
    return "ms" if suite.startswith("triangle") else rate_unit(device)[0]


def _figure(row: Row, name: str, device: str) -> float:
    if name not in row.seconds:
        return row.bytes_beyond_output.get(name, 0) / 1e6
    if per_second := {"ms": 1e3, "us": 1e6}.get(_quantity(row.suite, device)):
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
    return (f"{figure:.0f}" if figure >= 100 else f"{figure:#.3g}") + error


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        f"| {first.ljust(widths[0])} | {' | '.join(map(str.rjust, rest, widths[1:]))} |"
        for first, *rest in [lines[0], rule, *lines[1:]]
    )


def table(suite: str, rows: list[Row], device: str) -> str:
    """Return one suite's rows as Markdown."""
    names = _names(rows)
    ratios = {row.case: row.ratio for row in rows if row.ratio is not None}
    lines = [["case", *names, "ratio"]]
    for row in rows:
        ratio = f"{row.ratio:.2f}" if row.ratio else ""
        lines.append(
            [row.case + " (graph)" * row.graphed, *(_cell(row, n, device) for n in names), ratio]
        )
    title = _quantity(suite, device)
    parts = [f"## {suite}, {title}", _markdown(lines if ratios else [line[:-1] for line in lines])]
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios.values())
        summary = f"Geometric mean of the ratio to the fastest other: {mean:.3f}"
        if at_128 := [ratio for case, ratio in ratios.items() if " d128 " in case]:
            summary += f"; at D = 128: {statistics.geometric_mean(at_128):.3f}"
        parts.append(f"{summary}; lowest: {min(ratios.values()):.3f}.")
    failures = [
        f"- {name} on {row.case}: {why}" for row in rows for name, why in row.failures.items()
    ]
    return "\n\n".join([*parts, "\n".join(failures)] if failures else parts)


def plot(suites: dict[str, list[Row]], title: str, device: str, path: Path) -> None:
    """Draw a bar for each contender and case. Raises ImportError without Matplotlib."""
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
        if _quantity(suite, device) in ("ms", "us"):
            axes.set_xscale("log")
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.set_xlabel(f"{suite}, {_quantity(suite, device)}")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)
