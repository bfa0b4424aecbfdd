"""Tables on the terminal. Names are printed as text, never as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*(Column(Text(title), overflow="fold") for title in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(
            *(Text(f"{cell:.4f}" if isinstance(cell, float) else "-" if cell is None else str(cell)) for cell in row)
        )
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_figures(figures: Mapping[str, Any]) -> None:
    print_table(
        ("Figure", "Value"), ((name, value) for name, value in figures.items() if isinstance(value, int | float | str))
    )
