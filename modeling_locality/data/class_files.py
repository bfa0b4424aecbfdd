"""Files that name classes: lists, JSON maps and colour maps."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..storage import read_json, read_text
from .delimited import read_table
from .masks import color_value
from .records import clean_name

CLASS_FILES = ("classes.txt", "class_names.txt", "id2label.json")
_SEPARATOR = r"[\s,;:]+"
_COLOR = re.compile(
    rf"(?:^|(?<=[\s,;:(\[\"]))(?:#([0-9a-fA-F]{{6}})|(\d+){_SEPARATOR}(\d+){_SEPARATOR}(\d+))"
    r"(?=[\s,;:)\]\"]*$|::)"
)
_LEADING_COLOR = re.compile(rf"^(?:#([0-9a-fA-F]{{6}})|(\d+){_SEPARATOR}(\d+){_SEPARATOR}(\d+))(?=[\s,;:])")


def _lines(path: Path) -> list[tuple[int, str]]:
    lines = ((number, clean_name(line)) for number, line in enumerate(read_text(path).splitlines(), 1))
    return [(number, line) for number, line in lines if line.strip(",;") and not line.startswith("# ")]


def _require_distinct(items: Sequence[object], where: object, what: str) -> None:
    if not items:
        raise UserError(f"{where} lists no {what}.")
    item, count = Counter(items).most_common(1)[0]
    if count > 1:
        raise UserError(f"{where} repeats one of its {what} (entry {items.index(item) + 1}). Make them distinct.")


def read_class_names(given: Sequence[str]) -> list[str]:
    """Names in id order, from the names themselves or from one file.

    A text file has a name per line, optionally after its id. JSON is a list, or a map between ids and names.
    """
    if len(given) != 1:
        names = [clean_name(name) for name in given]
        _require_distinct(names, "`class_names`", "class names")
        return names
    path = Path(given[0]).expanduser()
    if path.suffix.lower() == ".json":
        content = read_json(path)
        if not isinstance(content, list | dict):
            raise UserError(f"{path} must hold a list of names, or a map between ids and names.")
        pairs = [(str(a), str(b)) for a, b in (content.items() if isinstance(content, dict) else enumerate(content))]
        if not all(index.isdecimal() for index, _ in pairs):
            pairs = [(index, name) for name, index in pairs]
    else:
        pairs = _numbered([line for _, line in _lines(path)])
    names = [clean_name(name) for name in _in_id_order(pairs, path)]
    _require_distinct(names, path, "class names")
    return names


def _numbered(names: list[str]) -> list[tuple[str, str]]:
    """(id, name), by the number that every name starts with or else by position."""
    pairs = [(match[1], match[2]) for name in names if (match := re.fullmatch(r"(\d+)[\s,;:]+(.+)", name))]
    return pairs if len(pairs) == len(names) else [(str(index), name) for index, name in enumerate(names)]


def _in_id_order(pairs: Sequence[tuple[str, Any]], path: Path) -> list[Any]:
    by_id = {int(index): item for index, item in pairs if index.strip().isdecimal()}
    if sorted(by_id) != list(range(len(pairs))):
        raise UserError(f"The class ids in {path} must run from 0 to {len(pairs) - 1}, each once.")
    return [by_id[index] for index in range(len(by_id))]


def _color_lines(path: Path) -> list[tuple[int, str]]:
    """A table with named columns is restated as the plain lines of a file without a header."""
    rows = read_table(path, ("r", "red", "color", "colour", "hex", "rgb"))
    if not rows or not {"name", "class", "label", "class_name"} & rows[0][1].keys():
        lines = _lines(path)
        has_header = bool(lines) and not re.search(r"[\d#]", lines[0][1])
        if has_header and re.search(r"\bb(lue)?\W+g(reen)?\b", lines[0][1], re.IGNORECASE):
            raise UserError(f"{path} lists its channels in another order, so it needs a `name` column.")
        return lines[has_header:]

    def cell(cells: dict[str, str], *names: str) -> str:
        return next((clean_name(cells[name]) for name in names if name in cells), "")

    restated = []
    for number, cells in rows:
        channels = [cell(cells, name, name[0]) for name in ("red", "green", "blue")]
        color = cell(cells, "color", "colour", "hex", "rgb") or " ".join(channels)
        if not _COLOR.fullmatch(color := color.strip("()[] ")):
            raise UserError(f"{path}, line {number}: expected a colour (R G B or #rrggbb); got {color!r}.")
        name = cell(cells, "name", "class_name", "class", "label")
        restated.append((number, f"{cell(cells, 'id', 'index', 'class_id')} {name} {color}"))
    return restated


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
    pairs = [(index, (name, value)) for (index, name), value in zip(_numbered(names), values, strict=True)]
    classes = _in_id_order(pairs, path)
    names, values = [name for name, _ in classes], [value for _, value in classes]
    _require_distinct(values, path, "colours")
    _require_distinct(names, path, "class names")
    return names, values
