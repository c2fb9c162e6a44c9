"""plot.py BENCH_JSON SVG: draws every ratio that has a target, as our time over the peer's."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

MET, MISSED, INK = "#2a78b5", "#d1622b", "#333333"
TICKS = [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2]


class Row(NamedTuple):
    label: str
    low: float
    median: float
    high: float
    target: float
    met: bool


def rows_of(report: dict[str, Any]) -> Iterator[Row]:
    cases = (case for each in report["benchmarks"].values() for case in each["cases"])
    for case in cases:
        for figure in case["figures"]:
            names = figure["name"].split(" / ")
            if figure["unit"] != "x" or figure["met"] is None or len(names) != 2:
                continue
            spread = figure["spread"]
            values = [spread["q1"], spread["median"], spread["q3"]]
            ours_first = figure["at_most"] is not None
            low, median, high = sorted(x if ours_first else 1 / x for x in values)
            target = figure["at_most"] if ours_first else 1 / figure["at_least"]
            measure = "CPU of " if names[0].startswith("CPU") else ""
            label = f"{case['title']} | {measure}{names[ours_first]}"
            yield Row(label, low, median, high, target, figure["met"])


def draw(rows: list[Row], path: str) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure = Figure(figsize=(9.5, 1 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        axes.barh(y, row.median - 1, left=1, height=0.6, color=MET if row.met else MISSED)
        axes.plot([row.low, row.high], [y, y], color=INK, linewidth=1)
    targets = [row.target for row in rows]
    axes.scatter(targets, range(len(rows)), marker="d", s=16, color=INK, label="target", zorder=3)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xscale("log", base=2)
    ticks = [tick for tick in TICKS if tick * 2 > min(row.low for row in rows)]
    axes.set_xticks(ticks, [f"{x:g}" if x >= 1 else f"1/{1 / x:g}" for x in ticks])
    axes.set_xlabel("gradcoord's time / the peer's\nLeft is faster; orange misses its target")
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.legend(loc="lower left", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    if found := list(rows_of(json.loads(Path(sys.argv[1]).read_text()))):
        draw(found, sys.argv[2])
        print(f"The plot is in {sys.argv[2]}")
