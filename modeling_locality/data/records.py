"""The form that every layout is read into: a `Source`, with named splits of records that are not yet decoded."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from ..core.errors import UserError

if TYPE_CHECKING:
    import datasets

MAX_CLASSES = 10_000
CLASSES_KEY = "locality_classes"  # in the JSON that `predict` writes, it lists the model's classes in id order
GUESS_KEY = "locality_guess"  # in a predicted LabelMe file: its `guess_digest`, which any correction breaks
SCORED_ROLES = ("validation", "test")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}

Encoded = str | bytes | Image.Image  # a path, a file's contents, or an open image
SplitChooser = Callable[[list[str]], str | None]  # takes a data set's split names, and returns the only one to read


@dataclass(frozen=True)
class Drawing:
    """A mask that is computed when it is needed, from shapes or from other files. Messages call it `name`."""

    name: str
    draw: Callable[[bool], np.ndarray]  # takes whether to read palettes by colour, and returns the stored values


class Record(NamedTuple):
    """One photo with its label or mask. The label is the class's name, since ids depend on all the splits."""

    name: str  # used in messages and output files
    image: Encoded
    label: str | None = None
    mask: Encoded | Drawing | None = None
    is_guess: bool = False  # whether `predict` wrote the label, and nobody has changed its file since

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or self.mask is not None

    @property
    def photo_key(self) -> str:
        """Text that is equal for the records of one file, or of equal bytes. The photo is not decoded."""
        if isinstance(self.image, bytes):
            return blake2b(self.image, digest_size=16).hexdigest()
        return os.path.realpath(self.image) if isinstance(self.image, str) else self.name


@dataclass
class LazyRecords(Sequence[Record]):
    """A sequence that fetches each record by its key when it is asked for."""

    fetch: Callable[[int], Record]
    keys: Sequence[int] | np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyRecords(self.fetch, self.keys[index])
        return self.fetch(int(self.keys[index]))


@dataclass
class RecordStream:
    rows: "datasets.IterableDataset"
    to_record: Callable[[dict[str, Any], int], Record]

    def __iter__(self) -> Iterator[Record]:
        return (self.to_record(row, index) for index, row in enumerate(self.rows))


Records = Sequence[Record] | RecordStream


class Legend(NamedTuple):
    """A file that came with masks and names their classes, in id order."""

    name: str
    path: str
    names: list[str]
    colors: list[int]  # empty if the file gives none


@dataclass(kw_only=True)
class Source:
    """A data set as it was found.

    Attributes:
        layout: How the files are arranged, in words.
        label_column: The column that the labels come from, unless it declares its own classes.
        legend: A file that may name the classes. Whether it fits is only known once the masks are read.
        mask_values: The value that masks store for each class, if the layout defines it.
        ignored_values: The mask values that the layout defines as unlabelled.
        has_stuff_train_ids: Whether the masks are COCO-Stuff's, already renumbered to its 171 classes.
        has_only_clicks: Whether all the shapes are points, which makes the labels sparse.
        has_mostly_strokes: Whether most of the shapes are points or lines, and they have several labels.
        others: The labels of further photos, in other formats. Their classes are not yet matched to this source's.
        is_all_inside: Whether every file that is read lies in the folder or the zip that was given.
        unlabelled: The names of the splits that have no labels or masks.
        notices: Messages for the user that do not stop a run.
        bad_files: A message for each file that had to be left out of `splits`.
    """

    layout: str
    splits: Mapping[str, Records]
    class_names: list[str] | None = None
    label_column: str | None = None
    has_masks: bool = False
    legend: Legend | None = None
    mask_values: Sequence[int] | None = None
    ignored_values: Sequence[int] = ()
    has_stuff_train_ids: bool = False
    has_only_clicks: bool = False
    has_mostly_strokes: bool = False
    others: list["Source"] = field(default_factory=list)
    num_guesses: int = field(default=0, init=False)
    is_all_inside: bool = True
    unlabelled: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)
    bad_files: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Find the labels and the unlabelled splits of records that are listed. A table's reader finds its own."""
        labels: set[str] = set()
        for name, records in self.splits.items():
            labels.update(record.label for record in records if record.label is not None)
            self.num_guesses += sum(record.is_guess for record in records)
            is_scored = split_role(name) in SCORED_ROLES
            if all(not record.is_labelled or (record.is_guess and is_scored) for record in records):
                self.unlabelled.add(name)
        self.class_names = self.class_names or sort_names(labels) or None


def split_role(name: str | None) -> str | None:
    """Return `train`, `validation` or `test` for any usual spelling (`Val`, `train2017`, `test_set`), else None."""
    word = re.sub(r"[-_ ]?(\d{4}|set|data)$", "", (name or "").lower())
    for role, words in _SPLIT_WORDS.items():
        if word in words:
            return role
    return None


def find_split_name(words: Iterable[str]) -> str | None:
    return next(filter(split_role, words), None)


def printable(name: str) -> str:
    """Write the bytes of a file name that are not UTF-8 as `%E9`, since Python cannot print or save them."""
    return re.sub("[\ud800-\udfff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def clean_name(name: str) -> str:
    """Normalise a name. macOS stores accents apart from their letters, and pasted text has no-break spaces."""
    return unicodedata.normalize("NFC", printable(name).replace("\xa0", " ").strip())


def class_name(value: object, file: object) -> str:
    """Return a class name that was read from a JSON `file`, where it may be a number but must not be missing."""
    if value is None or not str(value).strip():
        raise UserError(f"{file} has a class without a name")
    return clean_name(str(value))


def sort_names(names: Iterable[str]) -> list[str]:
    """Return the distinct class names in id order: by value if all are whole numbers, and otherwise as text."""
    distinct = sorted(set(names))
    if all(name.isdecimal() for name in distinct):
        distinct.sort(key=int)
    return distinct


def distinct_names(names: Iterable[str]) -> list[str]:
    """Return the names with the class id appended to each repeat, such as ImageNet's second `crane`."""
    distinct: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in distinct:
            name = f"{name} ({index})"
        distinct[name] = None
    return list(distinct)


def is_background(name: str) -> bool:
    return name.strip("_").casefold() == "background"


def background_id(names: Iterable[str]) -> int | None:
    return next((index for index, name in enumerate(names) if is_background(name)), None)


def with_background(names: Iterable[str]) -> list[str]:
    """Return the classes of drawn masks, in which the background is class 0."""
    return ["background", *(name for name in names if not is_background(name))]


def guess_digest(shapes: object, flags: object) -> str:
    """Return a digest of what a person can change in a LabelMe file."""
    return hashlib.sha256(json.dumps([shapes, flags]).encode()).hexdigest()[:16]
