"""Files that give each class a name and a colour."""

import re
from pathlib import Path

from ...core.errors import UserError
from ..decoding.masks import color_value
from ..delimited import read_table
from ..records import clean_name
from .class_files import content_lines, in_id_order, numbered_names, require_distinct

_SEPARATOR = r"[\s,;:]+"
_COLOR = re.compile(
    rf"(?:^|(?<=[\s,;:(\[\"]))(?:#([0-9a-fA-F]{{6}})|(\d+){_SEPARATOR}(\d+){_SEPARATOR}(\d+))"
    r"(?=[\s,;:)\]\"]*$|::)"
)
_LEADING_COLOR = re.compile(rf"^(?:#([0-9a-fA-F]{{6}})|(\d+){_SEPARATOR}(\d+){_SEPARATOR}(\d+))(?=[\s,;:])")


def _color_lines(path: Path) -> list[tuple[int, str]]:
    """Return the file's entries as the plain lines that a file without a header has."""
    rows = read_table(path, ("r", "red", "color", "colour", "hex", "rgb"))
    if not rows or not {"name", "class", "label", "class_name"} & rows[0][1].keys():
        lines = content_lines(path)
        has_header = bool(lines) and not re.search(r"[\d#]", lines[0][1])
        if has_header and re.search(r"\bb(lue)?\W+g(reen)?\b", lines[0][1], re.IGNORECASE):
            raise UserError(f"{path} lists its channels in another order, so it needs a `name` column.")
        return lines[1:] if has_header else lines

    def cell(cells: dict[str, str], *names: str) -> str:
        return next((clean_name(cells[name]) for name in names if name in cells), "")

    lines = []
    for number, cells in rows:
        channels = [cell(cells, name, name[0]) for name in ("red", "green", "blue")]
        color = cell(cells, "color", "colour", "hex", "rgb") or " ".join(channels)
        color = color.strip("()[] ")
        if not _COLOR.fullmatch(color):
            raise UserError(f"{path}, line {number}: expected a colour (R G B or #rrggbb); got {color!r}.")
        name = cell(cells, "name", "class_name", "class", "label")
        lines.append((number, f"{cell(cells, 'id', 'index', 'class_id')} {name} {color}"))
    return lines


def read_color_map(name: str) -> tuple[list[str], list[int]]:
    """Class names and colour values in id order. A line has a name and `R G B` or `#rrggbb`, in either order."""
    path = Path(name).expanduser()
    names: list[str] = []
    values: list[int] = []
    for number, line in _color_lines(path):
        match = _COLOR.search(line) or _LEADING_COLOR.search(line)
        if match is None:
            raise UserError(f"{path}, line {number}: expected a name and a colour (R G B or #rrggbb); got {line!r}.")
        channels = list(bytes.fromhex(match[1])) if match[1] else [int(part) for part in match.groups()[1:]]
        if max(channels) > 255:
            raise UserError(f"{path}, line {number}: a colour's channels run from 0 to 255; got {line!r}.")
        names.append((line[: match.start()] + line[match.end() :]).strip(' \t,;:()[]"') or str(len(names)))
        values.append(color_value(*channels))
    pairs = [(index, (name, value)) for (index, name), value in zip(numbered_names(names), values, strict=True)]
    classes = in_id_order(pairs, path)
    names, values = [name for name, _ in classes], [value for _, value in classes]
    require_distinct(values, path, "colours")
    require_distinct(names, path, "class names")
    return names, values
