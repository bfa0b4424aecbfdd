"""Reads colour maps: files that give each class a name and a colour."""

import re
from pathlib import Path

from ...core.errors import UserError
from ..decoding.masks import color_value
from ..delimited import find_column, read_table
from ..records import clean_name
from .class_files import content_lines, in_id_order, numbered_names, require_distinct

_COLOR = r"(?:#([0-9a-fA-F]{6})|(\d+)[\s,;:]+(\d+)[\s,;:]+(\d+))"
_TRAILING_COLOR = re.compile(rf"(?:^|(?<=[\s,;:(\[\"])){_COLOR}(?=[\s,;:)\]\"]*$|::)")
_LEADING_COLOR = re.compile(rf"^{_COLOR}(?=[\s,;:])")
_NAME_COLUMNS = ("name", "class_name", "class", "label")
_COLOR_COLUMNS = ("color", "colour", "hex", "rgb")


def _cell(cells: dict[str, str], *columns: str) -> str:
    return clean_name(cells.get(find_column(cells, columns) or "", ""))


def _color_lines(path: Path) -> list[tuple[int, str]]:
    """Return each entry's line number and text. The rows of a table are rewritten as `id name colour`."""
    rows = read_table(path, ("r", "red", *_COLOR_COLUMNS))
    if not rows or not find_column(rows[0][1], _NAME_COLUMNS):
        lines = content_lines(path)
        has_header = bool(lines) and not re.search(r"[\d#]", lines[0][1])
        if has_header and re.search(r"\bb(lue)?\W+g(reen)?\b", lines[0][1], re.IGNORECASE):
            raise UserError(f"{path} lists its channels in another order, so it needs a `name` column.")
        return lines[1:] if has_header else lines
    lines = []
    for number, cells in rows:
        channels = [_cell(cells, name, name[0]) for name in ("red", "green", "blue")]
        color = (_cell(cells, *_COLOR_COLUMNS) or " ".join(channels)).strip("()[] ")
        if not re.fullmatch(_COLOR, color):
            raise UserError(f"{path}, line {number}: expected a colour (R G B or #rrggbb); got {color!r}.")
        lines.append((number, f"{_cell(cells, 'id', 'index', 'class_id')} {_cell(cells, *_NAME_COLUMNS)} {color}"))
    return lines


def read_color_map(name: str) -> tuple[list[str], list[int]]:
    """Return the class names and colours in id order. A line has a name and `R G B` or `#rrggbb`, in either order."""
    path = Path(name).expanduser()
    names: list[str] = []
    values: list[int] = []
    for number, line in _color_lines(path):
        match = _TRAILING_COLOR.search(line) or _LEADING_COLOR.search(line)
        if match is None:
            raise UserError(f"{path}, line {number}: expected a name and a colour (R G B or #rrggbb); got {line!r}.")
        channels = list(bytes.fromhex(match[1])) if match[1] else [int(part) for part in match.groups()[1:]]
        if max(channels) > 255:
            raise UserError(f"{path}, line {number}: a colour's channels run from 0 to 255; got {line!r}.")
        names.append((line[: match.start()] + line[match.end() :]).strip(' \t,;:()[]"') or str(len(names)))
        values.append(color_value(*channels))
    numbered = numbered_names(names)
    names = in_id_order(numbered, path)
    values = in_id_order([(index, value) for (index, _), value in zip(numbered, values, strict=True)], path)
    require_distinct(values, path, "colours")
    require_distinct(names, path, "class names")
    return names, values
