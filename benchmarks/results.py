"""One benchmark's figures: printed as they come, and saved for the chart."""

import json
from pathlib import Path


class Figures:
    def __init__(self, title: str) -> None:
        self._title = title
        self._shares: dict[str, float] = {}
        print(title)

    def add(self, name: str, share: float, detail: str = "") -> None:
        self._shares[name] = share
        print(f"  {name:<36}{share:7.1%}  {detail}".rstrip(), flush=True)

    def save(self, path: Path | None) -> None:
        if path:
            path.write_text(json.dumps({"title": self._title, "shares": self._shares}, indent=2))
