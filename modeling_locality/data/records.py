"""What every kind of data source is reduced to: named splits of undecoded records."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from ..core.errors import UserError

if TYPE_CHECKING:
    import datasets

MAX_CLASSES = 10_000

Encoded = str | bytes | Image.Image  # a path, a file's contents, or an image already open


SplitChooser = Callable[[list[str]], str | None]  # given a data set's split names, the only one that will be read


@dataclass(frozen=True)
class Drawing(ABC):
    """A mask that is made on demand, from shapes or from several files."""

    name: str  # for messages

    @abstractmethod
    def draw(self, by_color: bool) -> np.ndarray:
        """Return the (height, width) values, as a mask file would store them."""


class Record(NamedTuple):
    name: str  # for messages and output files
    image: Encoded
    label: str | None = None  # the class's name, so that ids never depend on which split holds which classes
    mask: Encoded | Drawing | None = None


class LazyRecords(Sequence[Record]):
    """Records fetched on demand by their keys."""

    def __init__(self, fetch: Callable[[int], Record], keys: Sequence[int]) -> None:
        self.fetch, self.keys = fetch, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyRecords(self.fetch, self.keys[index])
        return self.fetch(int(self.keys[index]))


@dataclass
class RecordStream:
    """Records of a `datasets.IterableDataset`."""

    rows: "datasets.IterableDataset"
    to_record: Callable[[dict[str, Any], int], Record]

    def __iter__(self) -> Iterator[Record]:
        return (self.to_record(row, index) for index, row in enumerate(self.rows))


Records = Sequence[Record] | RecordStream


@dataclass(kw_only=True)
class Source:
    """A data set as it was found.

    Attributes:
        layout: How it is arranged, in words.
        mask_values: The stored value of each class, where the layout fixes them.
        ignored_values: The stored values that this layout leaves unlabelled.
        has_stuff_train_ids: Whether the masks are COCO-Stuff's, already renumbered to its 171 classes.
        unlabelled: The splits without any labels or masks.
        notices: What the user should know.
        bad_files: Files that are left out of `splits`, each with its fault.
    """

    layout: str
    splits: dict[str, Records]
    class_names: list[str] | None = None
    has_masks: bool = False
    mask_values: Sequence[int] | None = None
    ignored_values: Sequence[int] = ()
    has_stuff_train_ids: bool = False
    unlabelled: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)
    bad_files: list[str] = field(default_factory=list)


_ROLES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}


def split_role(name: str) -> str | None:
    """`train`, `validation` or `test` for any usual spelling (`Val`, `train2017`, `test_set`), else None."""
    word = re.sub(r"[-_ ]?(\d{4}|set|data)$", "", name.lower())
    return next((role for role, words in _ROLES.items() if word in words), None)


def role_in(words: Iterable[str]) -> str | None:
    """Return the first of these folder names or words that names a split."""
    return next((word for word in words if split_role(word)), None)


def printable(name: str) -> str:
    """Spell the bytes of a file name that are not UTF-8 as `%E9`. Python holds them as text that cannot be written."""
    return re.sub("[\ud800-\udfff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def clean_name(name: str) -> str:
    """One spelling per name: macOS stores accents apart from their letters, and pasted text has no-break spaces."""
    return unicodedata.normalize("NFC", printable(name).replace("\xa0", " ").strip())


def stored_name(value: object, file: object) -> str:
    """Return a class's name from a JSON file, in which it may be a number but not missing."""
    if value is None or not str(value).strip():
        raise UserError(f"{file} has a class without a name")
    return clean_name(str(value))


def sort_names(names: Iterable[str]) -> list[str]:
    """Distinct class names in id order: by value if all are whole numbers, otherwise as text."""
    distinct = sorted(set(names))
    return sorted(distinct, key=int) if all(name.isdecimal() for name in distinct) else distinct


def labelled_source(layout: str, splits: dict[str, list[Record]]) -> Source:
    """A source whose classes are the labels found in any split."""
    names = sort_names(record.label for records in splits.values() for record in records if record.label is not None)
    unlabelled = {name for name, records in splits.items() if all(record.label is None for record in records)}
    return Source(layout=layout, splits=dict(splits), class_names=names or None, unlabelled=unlabelled)


def mask_source(layout: str, splits: dict[str, list[Record]]) -> Source:
    unlabelled = {name for name, records in splits.items() if all(record.mask is None for record in records)}
    return Source(layout=layout, splits=dict(splits), has_masks=True, unlabelled=unlabelled)


def distinct_names(names: Iterable[str]) -> list[str]:
    """Keep every class at its id. A repeated name, such as ImageNet's second `crane`, gets its id added."""
    distinct: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in distinct:
            name = f"{name} ({index})"
        distinct[name] = None
    return list(distinct)


def is_background(name: str) -> bool:
    return name.strip("_").casefold() == "background"


def with_background(names: Iterable[str]) -> list[str]:
    """Return the classes of drawn masks, in which the background is 0."""
    return ["background", *(name for name in names if not is_background(name))]


def shapes_source(layout: str, splits: dict[str, list[Record]], class_names: list[str]) -> Source:
    """A source whose masks are drawn, with each class's id as its value."""
    if len(class_names) > MAX_CLASSES:
        raise UserError(f"The labels have {len(class_names)} classes, and the limit is {MAX_CLASSES}.")
    source = mask_source(layout, splits)
    source.class_names, source.mask_values = class_names, range(len(class_names))
    source.ignored_values = [ignored_value(len(class_names))]
    return source


def ignored_value(num_classes: int) -> int:
    return 255 if num_classes <= 255 else 65535
