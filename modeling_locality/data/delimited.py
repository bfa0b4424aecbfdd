"""Tables with a header, separated by commas, semicolons, tabs or bars. Every cell stays text.

The `csv` module reads them, because messages need line numbers, and because pandas 3.1's `read_csv` failed all five
files that it was tried on. It shifted the columns of rows with an extra cell, renamed a repeated column, joined rows
at a stray quote, split a title line at its spaces, and refused a trailing delimiter.
"""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from ..core.errors import UserError, blaming_input
from ..core.storage import read_text
from .records import clean_name

TableRow = tuple[int, dict[str, str]]  # the line number, and the cells by column
_MAX_TITLE_LINES = 50


def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", clean_name(name).lower())


def _find_header(lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names a known column is the header, and settles the delimiter."""
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [column_name(cell) for cell in cells]
            if len(header) > 1 and set(header) & set(known):
                return start, delimiter, header
    return None


def read_table(path: Path, known: Collection[str]) -> list[TableRow] | None:
    """The rows that are not empty, or None if no header has one of the `known` columns."""
    lines, rows = io.StringIO(read_text(path), newline="").readlines(), []
    with blaming_input(f"{path} is not a valid table", csv.Error):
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
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"{path}, line {number}, has more cells than the header. Quote any with `{delimiter}`.")
            if any(delimiter in cell.partition("\n")[2] for cell in cells):
                raise UserError(f"{path} has a quote that is not closed, in the row that ends on line {number}.")
            if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != header:
                padded = zip(header, [*cells, *[""] * len(header)], strict=False)
                rows.append((number, {name: cell for name, cell in padded if name}))
    return rows
