"""Draws the figures that the other benchmarks saved with --json, one row each."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_TITLE_WIDTH = 78  # characters across a whole row


def _draw(axes: Any, panel: dict[str, Any], title_width: int) -> None:
    shares = {name: 100 * share for name, share in panel["shares"].items() if "PostgreSQL" not in name}
    colours = ["#1f6feb" if name.startswith("context-proxy") else "#a8b1bb" for name in shares]
    axes.bar_label(axes.barh(list(shares), list(shares.values()), color=colours), fmt="%.1f%%", padding=3)
    axes.set(xlim=(0, max(100, *shares.values()) * 1.3), xticks=[])
    axes.set_title(
        textwrap.fill(panel["title"], title_width, break_on_hyphens=False), loc="left", fontsize=9, fontweight="bold"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    rows = [json.loads(path.read_text()) for path in options.results]
    matplotlib.rcParams.update({"svg.hashsalt": "chart", "svg.fonttype": "none", "font.size": 9})
    figure = Figure(figsize=(9, 1.9 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 1)
    for place, row in enumerate(rows):
        columns = grid[place].subgridspec(1, len(row))
        for column, panel in enumerate(row):
            axes = figure.add_subplot(columns[column])
            _draw(axes, panel, title_width=_TITLE_WIDTH // len(row))
            if column:
                axes.set_yticks([])  # the first panel names the contenders
    figure.savefig(
        options.output, metadata={"Date": None, "Creator": None} if options.output.suffix == ".svg" else None
    )


if __name__ == "__main__":
    main()
