"""Draws the figures that the other benchmarks saved with --json, one panel each."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    panels = [json.loads(path.read_text()) for path in options.results]
    matplotlib.rcParams.update({"svg.hashsalt": "chart", "svg.fonttype": "none", "font.size": 9})
    figure = Figure(figsize=(8, 1.9 * len(panels)), layout="constrained")
    grid: Any = figure.subplots(len(panels), squeeze=False)
    for (axes,), panel in zip(grid, panels, strict=True):
        shares = {name: 100 * share for name, share in panel["shares"].items() if "PostgreSQL" not in name}
        colours = ["#1f6feb" if name.startswith("context-proxy") else "#a8b1bb" for name in shares]
        axes.bar_label(axes.barh(list(shares), list(shares.values()), color=colours), fmt="%.1f%%", padding=3)
        axes.set(xlim=(0, max(100, *shares.values()) * 1.1), xticks=[])
        axes.set_title(panel["title"], loc="left", fontsize=9, fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(
        options.output, metadata={"Date": None, "Creator": None} if options.output.suffix == ".svg" else None
    )


if __name__ == "__main__":
    main()
