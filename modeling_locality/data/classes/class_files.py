"""Reads files that name the classes: lists, tables and JSON maps."""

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


def given_class_names(options: DataOptions) -> list[str] | None:
    return read_class_names(options.class_names, options.normalize_labels) if options.class_names else None


def read_class_names(given: Sequence[str], detect_header: bool = True) -> list[str]:
    """Return class names in id order. `given` holds the names themselves, or the path of one file.

    A text file has a name per line, optionally after its id. A JSON file has a list, or a map between ids and names.
    """
    if len(given) != 1:
        return _rename_repeats(list(map(clean_name, given)), "`class_names`")
    path = Path(given[0]).expanduser()
    if path.suffix.lower() == ".json":
        pairs = _json_pairs(path)
    elif detect_header:
        pairs = _table_pairs(path)
    else:
        pairs = numbered_names([line for _, line in content_lines(path)])
    return _rename_repeats(list(map(clean_name, in_id_order(pairs, path))), path)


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
    """Return the (id, name) pairs of a text file that may have a header."""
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
        return numbered_names(lines[1:])
    # An unnumbered line among numbered ones would shift the ids after it.
    numbered = list(filter(_NUMBERED_NAME.fullmatch, lines))
    if 1 < len(numbered) < len(lines) and numbered[0].startswith("0"):
        other = next(line for line in lines if line not in numbered)
        raise UserError(f"{path} numbers its classes, except in the line {other!r}. Remove that line, or number it.")
    return numbered_names(lines)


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


def numbered_names(names: list[str]) -> list[tuple[str, str]]:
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
