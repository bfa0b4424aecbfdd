"""Tables on the terminal. Names are printed as text, never as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..reports.cells import cell_text, single_figures


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(Text(title), overflow="fold") for title in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(cell_text(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_figures(figures: Mapping[str, object]) -> None:
    print_table(("Figure", "Value"), single_figures(figures).items())
