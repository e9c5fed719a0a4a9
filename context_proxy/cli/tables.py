"""Tables for a terminal. Cells are plain text, so nothing in a conversation is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def show(headings: Sequence[str], rows: Iterable[Sequence[str | int]], left: int = 1) -> None:
    """The first `left` columns hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=400)).print(table)


def dollars(amount: float | None) -> str:
    return "no price" if amount is None else f"{'-' if round(amount, 4) < 0 else ''}${abs(amount):,.4f}"
