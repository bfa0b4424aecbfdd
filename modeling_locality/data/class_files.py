"""Files that name classes: lists, JSON maps and colour maps."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..storage import read_json, read_text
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
        lines = [line for _, line in _lines(path)]
        numbered = [re.fullmatch(r"(\d+)[\s,;:]+(.+)", line) for line in lines]
        pairs = [(match[1], match[2]) for match in numbered if match]
        if len(pairs) < len(lines):
            pairs = [(str(index), line) for index, line in enumerate(lines)]
    by_id = {int(index): clean_name(name) for index, name in pairs if index.isdecimal()}
    if sorted(by_id) != list(range(len(pairs))):
        raise UserError(f"The class ids in {path} must run from 0 to {len(pairs) - 1}, each once.")
    names = [by_id[index] for index in range(len(by_id))]
    _require_distinct(names, path, "class names")
    return names


def read_color_map(name: str) -> tuple[list[str], list[int]]:
    """Class names and colour values in id order. A line has a name and `R G B` or `#rrggbb`, in either order."""
    path = Path(name).expanduser()
    names: list[str] = []
    values: list[int] = []
    for position, (number, line) in enumerate(_lines(path)):
        match = _COLOR.search(line) or _LEADING_COLOR.search(line)
        if match is None:
            if position == 0 and not re.search(r"\d", line):
                continue  # a header
            raise UserError(f"{path}, line {number}: expected a name and a colour (R G B or #rrggbb); got {line!r}.")
        channels = list(bytes.fromhex(match[1])) if match[1] else [int(part) for part in match.groups()[1:]]
        if max(channels) > 255:
            raise UserError(f"{path}, line {number}: a colour's channels run from 0 to 255; got {line!r}.")
        names.append((line[: match.start()] + line[match.end() :]).strip(' \t,;:()[]"') or str(len(names)))
        values.append(color_value(*channels))
    _require_distinct(values, path, "colours")
    _require_distinct(names, path, "class names")
    return names, values
