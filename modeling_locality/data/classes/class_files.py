"""Reads files that name the classes: lists, tables, JSON maps, and colour maps, which also give each a colour."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import TypeVar

from ...core.errors import UserError, some
from ...core.storage import read_json, read_text
from ...transforms.masks import color_value
from ..delimited import column_name, find_column, read_table
from ..options import DataOptions
from ..records import clean_name, distinct_names

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ID_COLUMNS = ("id", "index", "idx", "value", "pixel_value", "class_id", "label_id", "category_id", "class_index")
_NAME_COLUMNS = ("name", "class", "label", "category", "class_name", "label_name", "category_name")
_HEADERS = {*_NAME_COLUMNS, "names", "classes", "labels", "categories", "class_names", "label_names"}
_HEADERS.update(map("_".join, product(_ID_COLUMNS, _NAME_COLUMNS)))
_NUMBERED_NAME = re.compile(r"(\d+)[\s,;:]+(.+)")
_COLOR = r"(?:#([0-9a-fA-F]{6})|(\d+)[\s,;:]+(\d+)[\s,;:]+(\d+))"
_TRAILING_COLOR = re.compile(rf"(?:^|(?<=[\s,;:(\[\"])){_COLOR}(?=[\s,;:)\]\"]*$|::)")
_LEADING_COLOR = re.compile(rf"^{_COLOR}(?=[\s,;:])")
_COLOR_COLUMNS = ("color", "colour", "hex", "rgb")


def content_lines(path: Path) -> list[tuple[int, str]]:
    """Return the number and the text of each line that is neither empty nor a comment."""
    lines = enumerate(map(clean_name, read_text(path).splitlines()), 1)
    return [(number, line) for number, line in lines if line.strip(",;") and not line.startswith("# ")]


def require_distinct(items: Sequence[object], where: object, what: str) -> None:
    if not items:
        raise UserError(f"{where} lists no {what}.")
    item, count = Counter(items).most_common(1)[0]
    if count > 1:
        raise UserError(f"{where} repeats one of its {what} (entry {items.index(item) + 1}). Make them distinct.")


def read_class_names(path: Path) -> list[str]:
    """Return the names in id order, from JSON or from a text file with a name per line, optionally after its id."""
    pairs = _json_pairs(path) if path.suffix.lower() == ".json" else _table_pairs(path)
    return _rename_repeats(list(map(clean_name, in_id_order(pairs, path))), path)


def given_class_names(options: DataOptions) -> list[str] | None:
    """Return the user's `class_names`, which are the names themselves or the path of one file."""
    given = options.class_names or []
    if len(given) == 1:
        return read_class_names(Path(given[0]).expanduser())
    return _rename_repeats(list(map(clean_name, given)), "`class_names`") if given else None


def _json_pairs(path: Path) -> list[tuple[str, str]]:
    """Return the (id, name) pairs of a JSON list, an `id2label` map or a `label2id` map."""
    content = read_json(path)
    if isinstance(content, list):
        content = dict(enumerate(content))
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a list of names, or a map between ids and names.")
    if all(str(key).isdecimal() for key in content):
        return [(str(index), str(name)) for index, name in content.items()]
    return [(str(index), name) for name, index in content.items()]


def _table_pairs(path: Path) -> list[tuple[str, str]]:
    rows = read_table(path, _NAME_COLUMNS)
    if rows:
        id_column = find_column(rows[0][1], _ID_COLUMNS)
        name_column = find_column(rows[0][1], _NAME_COLUMNS)
        if id_column and name_column:
            return [(cells[id_column], cells[name_column]) for _, cells in rows]
    lines = [line for _, line in content_lines(path)]
    first = column_name(lines[0].strip(',;:"')) if lines else ""
    if first in _ID_COLUMNS and lines[1:2] == ["0"]:
        raise UserError(f"{path} has a column of ids and none of names.")
    if first in _HEADERS:
        return _numbered_names(lines[1:])
    # An unnumbered line among numbered ones would shift the ids after it.
    numbered = list(filter(_NUMBERED_NAME.fullmatch, lines))
    if 1 < len(numbered) < len(lines) and numbered[0].startswith("0"):
        other = next(line for line in lines if line not in numbered)
        raise UserError(f"{path} numbers its classes, except in the line {other!r}. Remove that line, or number it.")
    return _numbered_names(lines)


def _rename_repeats(names: list[str], where: object) -> list[str]:
    """Make the names distinct. Two classes may share a name, as in ImageNet, but twice in a row is a typing error."""
    if not names:
        raise UserError(f"{where} lists no class names.")
    for place, (first, second) in enumerate(pairwise(names), 1):
        if first == second:
            raise UserError(f"{where} repeats one of its class names (entry {place}). Make them distinct.")
    distinct = distinct_names(names)
    renamed = [new for old, new in zip(names, distinct, strict=True) if old != new]
    if renamed:
        logger.warning(f"{where} gives two classes one name. The later ones are called {some(renamed)}.")
    return distinct


def _numbered_names(names: list[str]) -> list[tuple[str, str]]:
    """Return (id, name) pairs. If every name starts with a number, that is its id; otherwise its position is."""
    matches = list(map(_NUMBERED_NAME.fullmatch, names))
    if all(matches):
        return [(match[1], match[2]) for match in matches if match]
    return [(str(index), name) for index, name in enumerate(names)]


def in_id_order(pairs: Sequence[tuple[str, T]], path: object) -> list[T]:
    """Return the items of (id, item) pairs, sorted by their ids, which must count from 0."""
    by_id = {int(index): item for index, item in pairs if index.strip().isdecimal()}
    if sorted(by_id) != list(range(len(pairs))):
        raise UserError(f"The class ids in {path} must run from 0 to {len(pairs) - 1}, each once.")
    return [by_id[index] for index in range(len(by_id))]


def require_one_spelling(labels: set[str]) -> None:
    """Refuse labels such as `cat` and `Cat`, which would silently become two classes."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        if len(label) == 1:  # in character recognition, `a` and `A` are two classes
            continue
        spelling = " ".join(unicodedata.normalize("NFKC", label).casefold().removesuffix(".").split())
        other = seen.setdefault(spelling, label)
        if other != label:
            raise UserError(
                f"The labels {other!r} and {label!r} differ only in case, spacing or a full stop. Spell them alike "
                "if they are one class, or rename one if they are two."
            )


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
    numbered = _numbered_names(names)
    names = in_id_order(numbered, path)
    values = in_id_order([(index, value) for (index, _), value in zip(numbered, values, strict=True)], path)
    require_distinct(values, path, "colours")
    require_distinct(names, path, "class names")
    return names, values
