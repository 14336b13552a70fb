"""Plots the ratios in a Markdown file that holds a table from compare.py. Needs matplotlib."""

import argparse
import math
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

# Blue and orange, which colour-blind readers can tell apart.
WIN, LOSS = "#0072b2", "#d55e00"
# Lines of height that a setup's title and axis take.
MARGIN = 4
LINE_INCHES = 0.18


class Row(NamedTuple):
    label: str
    ratio: float


def read(path: Path) -> dict[str, list[Row]]:
    """The rows of every table from Setup to Ratio, by setup."""
    setups: dict[str, list[Row]] = {}
    inside = False
    for line in path.read_text(encoding="utf-8").splitlines():
        cells = [cell.strip(" `*") for cell in line.strip().strip("|").split("|")]
        if len(cells) < 4 or cells[0] == "Setup":
            inside = cells[:3] == ["Setup", "Test", "Size"] and cells[-1] == "Ratio"
        elif inside and cells[0].strip("-:"):
            if not 0 < (ratio := float(cells[-1])) < math.inf:
                raise ValueError(f"a log axis has no place for {line}")
            setups.setdefault(cells[0], []).append(Row(f"{cells[1]} {cells[2]}".strip(), ratio))
    if not setups:
        raise ValueError("there is no table with the columns Setup, Test, Size and Ratio")
    return setups


def draw_setup(axes: Axes, name: str, rows: list[Row], octaves: range) -> None:
    ratios = [row.ratio for row in rows]
    colours = [WIN if ratio <= 1 else LOSS for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, height=0.7, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(f"{name}: geometric mean {geometric_mean(ratios):.2f}", loc="left", fontsize=10, weight="bold")
    axes.set_xscale("log", base=2)
    axes.set_xlim(2.0 ** (octaves[0] - 0.5), 2.0 ** (octaves[-1] + 0.5))
    axes.set_xticks([2.0**n for n in octaves], [f"{2**n}" if n >= 0 else f"1/{2**-n}" for n in octaves])
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(which="both", length=0)
    axes.grid(axis="x", color="0.88")
    axes.set_axisbelow(True)
    axes.set_frame_on(False)


def draw(setups: dict[str, list[Row]]) -> Figure:
    """Two columns of about equal height, in the table's order."""
    logs = [math.log2(row.ratio) for rows in setups.values() for row in rows]
    octaves = range(math.floor(min(-1, *logs)), math.ceil(max(1, *logs)) + 1)
    names = list(setups)

    def lines(column: list[str]) -> int:
        return sum(len(setups[name]) + MARGIN for name in column)

    splits = ([names[:at], names[at:]] for at in range(1, len(names)))
    columns = min(splits, key=lambda split: max(map(lines, split)), default=[names])
    figure = Figure(figsize=(5.5 * len(columns), 0.8 + LINE_INCHES * max(map(lines, columns))), layout="constrained")
    page = figure.add_gridspec(1, len(columns))
    for x, column in enumerate(columns):
        grid = page[x].subgridspec(len(column), 1, height_ratios=[len(setups[name]) for name in column])
        for y, name in enumerate(column):
            draw_setup(figure.add_subplot(grid[y]), name, setups[name], octaves)
    figure.suptitle("Conga's time over the fastest peer's", fontsize=12, weight="bold")
    keys = [Patch(color=WIN, label="Conga is faster"), Patch(color=LOSS, label="Conga is slower")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="such as docs/performance.md")
    parser.add_argument("plot", type=Path, help="the file to write: .svg, or .png")
    options = parser.parse_args()
    # With a fixed salt and no date, the same table gives the same file.
    matplotlib.rc("svg", hashsalt="conga", fonttype="none")
    matplotlib.rc("font", size=9)
    try:
        draw(read(options.table)).savefig(options.plot, metadata={"Date": None, "Creator": None})
    except (OSError, ValueError) as error:
        sys.exit(f"cannot plot {options.table}: {error}")


if __name__ == "__main__":
    main()
