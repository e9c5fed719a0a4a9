"""What a picture takes of a model's window. The model scales it down to its limits, and then covers it with a grid."""

import math

from msgspec import Struct

_UNSEEN_SIZE = (1920, 1080)  # for a picture that is given by URL or file ID: a common screen


class Grid(Struct, frozen=True):
    cell: int  # pixels along each side
    cell_tokens: float = 1
    base_tokens: int = 0
    long_edge: float = math.inf
    short_edge: float = math.inf
    most_cells: float = math.inf

    def tokens(self, size: tuple[int, int] | None) -> int:
        short, long = sorted(size or _UNSEEN_SIZE)
        scale = min(1, self.long_edge / long, self.short_edge / short)
        across, down = (math.ceil(max(1, round(edge * scale)) / self.cell) for edge in (long, short))
        return self.base_tokens + math.ceil(min(across * down, self.most_cells) * self.cell_tokens)


class Vision(Struct, frozen=True):
    """One model's rules."""

    usual: Grid
    page_tokens: int  # for a page of a PDF, with its text. A round figure, since that text is not read
    # For a picture with that `detail`, where the model heeds it.
    low: Grid | None = None
    high: Grid | None = None
    original: Grid | None = None

    def picture_tokens(self, size: tuple[int, int] | None, detail: str) -> int:
        grid = {"low": self.low, "high": self.high, "original": self.original}.get(detail) or self.usual
        return grid.tokens(size)
