"""Files that name classes: lists and JSON maps."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from ...core.errors import UserError
from ...core.storage import read_json, read_text
from ..records import clean_name

T = TypeVar("T")

CLASS_FILES = ("classes.txt", "class_names.txt", "id2label.json")


def content_lines(path: Path) -> list[tuple[int, str]]:
    lines = ((number, clean_name(line)) for number, line in enumerate(read_text(path).splitlines(), 1))
    return [(number, line) for number, line in lines if line.strip(",;") and not line.startswith("# ")]


def require_distinct(items: Sequence[object], where: object, what: str) -> None:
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
        require_distinct(names, "`class_names`", "class names")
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
        pairs = numbered_names([line for _, line in content_lines(path)])
    names = [clean_name(name) for name in in_id_order(pairs, path)]
    require_distinct(names, path, "class names")
    return names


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
