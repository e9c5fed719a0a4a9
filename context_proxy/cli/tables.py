"""Tables for a terminal. Cells are plain text, so nothing in a conversation is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_PIPED_WIDTH = 400  # wide enough that no row is folded, so each stays one line for grep


def show(headings: Sequence[str], rows: Iterable[Sequence[str | int]], left: int = 1) -> None:
    """The first `left` columns hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_cell(value) for value in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=_PIPED_WIDTH)
    console.print(table)


def dollars(amount: float | None) -> str:
    if amount is None:
        return "no price"
    sign = "-" if round(amount, 4) < 0 else ""  # rounded first, so that a tiny loss is not shown as -$0.0000
    return f"{sign}${abs(amount):,.4f}"


def _cell(value: str | int) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text(value)
