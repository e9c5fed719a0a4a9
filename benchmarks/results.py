"""One benchmark's figures: printed as they come, and saved for the chart."""

import json
from pathlib import Path


class Figures:
    """One panel of the chart."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.shares: dict[str, float] = {}
        print(title)

    def add(self, name: str, share: float, detail: str = "") -> None:
        self.shares[name] = share
        print(f"  {name:<42}{share:7.1%}  {detail}".rstrip(), flush=True)

    def save(self, path: Path | None, *beside: "Figures") -> None:
        """The panels `beside` this one are drawn in its row, and have the same contenders."""
        if path:
            row = [{"title": panel.title, "shares": panel.shares} for panel in (self, *beside)]
            path.write_text(json.dumps(row, indent=2))
