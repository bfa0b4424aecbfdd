"""Reads tables that have a header and are separated by commas, semicolons, tabs or bars. Every cell stays text.

We use the `csv` module because messages need line numbers, and because pandas' `read_csv` hides faults: it shifts the
columns of a row with an extra cell, renames a repeated column, and joins rows at a stray quote.
"""

import csv
import io
import re
from collections.abc import Collection, Container, Iterable
from contextlib import ExitStack
from pathlib import Path

from ..core.errors import UserError, blaming_input
from ..core.storage import read_text
from .records import clean_name

TableRow = tuple[int, dict[str, str]]  # the line number, and the cells by column name
_MAX_TITLE_LINES = 50


def column_name(name: str) -> str:
    """Return a header cell in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", clean_name(name).lower())


def find_column(columns: Container[str], names: Iterable[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def _find_header(lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]] | None:
    """Return the index, delimiter and columns of the first line that names a `known` column."""
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            if len(header) > 1 and find_column(header, known):
                return start, delimiter, header
    return None


def read_table(path: Path, known: Collection[str]) -> list[TableRow] | None:
    """Return the rows that are not empty, or None if no header has one of the `known` columns."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    rows = []
    with blaming_input(f"{path} is not a valid table", csv.Error), ExitStack() as stack:
        usual_limit = csv.field_size_limit(2**31 - 1)  # a run-length mask can be far longer than a usual cell
        stack.callback(csv.field_size_limit, usual_limit)
        found = _find_header(lines, known)
        if found is None:
            return None
        start, delimiter, header = found
        repeated = [name for name in header if name and header.count(name) > 1]
        if repeated:
            raise UserError(f"{path} has two columns named `{repeated[0]}`. Keep one.")
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            number = start + 1 + reader.line_num
            if "".join(cells[len(header) :]).strip():
                raise UserError(f"{path}, line {number}, has more cells than the header. Quote any with `{delimiter}`.")
            if any(delimiter in cell.partition("\n")[2] for cell in cells):
                raise UserError(f"{path} has a quote that is not closed, in the row that ends on line {number}.")
            if "".join(cells).strip() and list(map(column_name, cells)) != header:
                cells += [""] * len(header)
                rows.append((number, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return rows
