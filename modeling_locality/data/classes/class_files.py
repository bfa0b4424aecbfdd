"""Files that name classes: lists and JSON maps."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from ...core.errors import UserError, some
from ...core.storage import read_json, read_text
from ..delimited import column_name, read_table
from ..options import DATA_VERSION
from ..records import clean_name, distinct_names

logger = logging.getLogger(__name__)
T = TypeVar("T")

CLASS_FILES = ("classes.txt", "class_names.txt", "id2label.json")


ROBOFLOW_CLASS_FILE = "_classes.csv"
_ID_COLUMNS = ("id", "index", "idx", "value", "pixel_value", "class_id", "label_id", "category_id", "class_index")
_NAME_COLUMNS = ("name", "class", "label", "category", "class_name", "label_name", "category_name")
_TITLES = (*_NAME_COLUMNS, "names", "classes", "labels", "categories", "class_names", "label_names")


def content_lines(path: Path) -> list[tuple[int, str]]:
    lines = ((number, clean_name(line)) for number, line in enumerate(read_text(path).splitlines(), 1))
    return [(number, line) for number, line in lines if line.strip(",;") and not line.startswith("# ")]


def require_distinct(items: Sequence[object], where: object, what: str) -> None:
    if not items:
        raise UserError(f"{where} lists no {what}.")
    item, count = Counter(items).most_common(1)[0]
    if count > 1:
        raise UserError(f"{where} repeats one of its {what} (entry {items.index(item) + 1}). Make them distinct.")


def _listed_pairs(path: Path) -> list[tuple[str, str]]:
    """Return the (id, name) pairs of a text file, which may have a header."""
    rows = read_table(path, _NAME_COLUMNS) or []
    columns = [
        next((name for name in known if name in cells), None)
        for known in (_ID_COLUMNS, _NAME_COLUMNS)
        for _, cells in rows[:1]
    ]
    if rows and columns[0] and columns[1]:
        return [(cells[columns[0]], cells[columns[1]]) for _, cells in rows]
    lines = [line for _, line in content_lines(path)]
    first = column_name(lines[0].strip(',;:"')) if lines else ""
    if first in _ID_COLUMNS and lines[1:2] == ["0"]:
        raise UserError(f"{path} has a column of ids and none of names.")
    is_header = first in _TITLES or any(first == f"{key}_{name}" for key in _ID_COLUMNS for name in _NAME_COLUMNS)
    if is_header:
        return numbered_names(lines[1:])
    # Unnumbered lines among numbered ones would each shift the ids.
    numbered = [line for line in lines if re.match(r"\d+[\s,;:]+\S", line)]
    if len(numbered) > 1 and len(numbered) < len(lines) and numbered[0].startswith("0"):
        other = next(line for line in lines if line not in numbered)
        raise UserError(f"{path} numbers its classes, except in the line {other!r}. Remove that line, or number it.")
    return numbered_names(lines)


def read_class_names(given: Sequence[str], data_version: int = DATA_VERSION) -> list[str]:
    """Names in id order, from the names themselves or from one file.

    A text file has a name per line, optionally after its id. JSON is a list, or a map between ids and names.
    """
    if len(given) != 1:
        return _told_apart([clean_name(name) for name in given], "`class_names`")
    path = Path(given[0]).expanduser()
    if path.suffix.lower() == ".json":
        content = read_json(path)
        if not isinstance(content, list | dict):
            raise UserError(f"{path} must hold a list of names, or a map between ids and names.")
        pairs = [(str(a), str(b)) for a, b in (content.items() if isinstance(content, dict) else enumerate(content))]
        if not all(index.isdecimal() for index, _ in pairs):
            pairs = [(index, name) for name, index in pairs]
    elif data_version == 1:
        pairs = numbered_names([line for _, line in content_lines(path)])
    else:
        pairs = _listed_pairs(path)
    names = [clean_name(name) for name in in_id_order(pairs, path)]
    return _told_apart(names, path)


def _told_apart(names: list[str], where: object) -> list[str]:
    """Two classes may share a name, as ImageNet's cranes do. The same name twice in a row is a slip."""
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
    """Pair each name with its id: the number that every name starts with, or else its position."""
    matches = [re.fullmatch(r"(\d+)[\s,;:]+(.+)", name) for name in names]
    if all(matches):
        return [(match[1], match[2]) for match in matches if match]
    return [(str(index), name) for index, name in enumerate(names)]


def in_id_order(pairs: Sequence[tuple[str, T]], path: Path) -> list[T]:
    by_id = {int(index): item for index, item in pairs if index.strip().isdecimal()}
    if sorted(by_id) != list(range(len(pairs))):
        raise UserError(f"The class ids in {path} must run from 0 to {len(pairs) - 1}, each once.")
    return [by_id[index] for index in range(len(by_id))]


def require_one_spelling(labels: set[str]) -> None:
    seen: dict[str, str] = {}
    for label in sorted(labels):
        spelling = " ".join(unicodedata.normalize("NFKC", label).casefold().removesuffix(".").split())
        if len(label) == 1:  # in character recognition, `a` and `A` are two classes
            continue
        other = seen.setdefault(spelling, label)
        if other != label:
            raise UserError(
                f"The labels {other!r} and {label!r} differ only in case, spacing or a full stop. Spell them alike "
                "if they are one class, or rename one if they are two."
            )
