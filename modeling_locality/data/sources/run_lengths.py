"""Reads Kaggle's CSV files of run-length masks. Runs are `start length` pairs, counted from 1 down the columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.errors import UserError
from ..classes.class_files import require_one_spelling
from ..decoding.photos import photo_size
from ..decoding.shapes import blank_mask
from ..delimited import column_name, find_column, read_table
from ..options import DataOptions
from ..records import Drawing, Record, Source, clean_name, find_split_name, sort_names, with_background
from .label_files import FILE_COLUMNS, LABEL_COLUMNS, normalize_label
from .listing import FileFinder, Listing, Parts, folder_split, not_found, photos_left_out, shown, stem, words_of

_RUN_NAMES = "encodedpixels encoded_pixels rle rle_mask mask_rle encoding segmentation annotation mask pixels"
_RUN_COLUMNS = _RUN_NAMES.split()
_RUN_HEADER = re.compile("|".join(_RUN_COLUMNS).encode(), re.IGNORECASE)
_JOINED_COLUMNS = ("imageid_classid", "image_label")  # their cells are like `a.jpg_2`
_CLASS_COLUMNS = (*LABEL_COLUMNS, "classid", "class_id", "category_id", "categoryid", "organ", "cell_type", "defect")
_NOT_A_CLASS = re.compile("width|height|size|usage|split|fold|id$")
_RUNS = re.compile(r"[0-9]{1,12}(\s+[0-9]{1,12})+")


@dataclass(frozen=True)
class RunLengthMask(Drawing):
    photo: str
    ignore_exif: bool
    objects: Sequence[tuple[int, str, str]]  # each object's line number, class and runs
    values: Mapping[str, int]  # the mask value of each class

    def draw(self, by_color: bool) -> np.ndarray:
        width, height = photo_size(self.photo, self.photo, self.ignore_exif)
        pixels = blank_mask((width, height), len(self.values)).ravel()
        shapes = []
        for number, label, text in self.objects:
            numbers = np.array(text.split() if _RUNS.fullmatch(text) else [0], dtype=np.int64)
            if len(numbers) % 2:
                raise UserError(
                    f"{self.name}, line {number}: expected pairs of a start and a length; got {text[:30]!r}"
                )
            runs = numbers.reshape(-1, 2)
            if runs[:, 0].min() < 1 or runs.sum(axis=1).max() > pixels.size + 1:
                raise UserError(
                    f"{self.name}, line {number}: a run lies outside pixels 1 to {pixels.size} of its photo"
                )
            shapes.append((self.values.get(label, 0), runs))
        for value, runs in sorted(shapes, key=lambda shape: -shape[1][:, 1].sum()):  # the smaller wins an overlap
            for start, length in runs.tolist():
                pixels[start - 1 : start - 1 + length] = value
        return pixels.reshape(width, height).T


def _entries(path: Path, options: DataOptions) -> Iterator[tuple[int, str, str, str]]:
    """Yield the line number, photo, class and runs of each row, or nothing if the table has no runs."""
    with path.open("rb") as file:
        head = file.read(4096).replace(b"\0", b"")
    try:
        rows = read_table(path, _RUN_COLUMNS) if _RUN_HEADER.search(head) else None
    except UserError:
        if re.search(rb"(?i)encoded.?pixels|\brle|_rle", head):
            raise
        return  # this table is about something else
    columns = list(rows[0][1]) if rows else []
    run_column = find_column(columns, _RUN_COLUMNS)
    if not rows or not run_column or not any(_RUNS.fullmatch(cells[run_column].strip()) for _, cells in rows):
        return
    for name in filter(None, (options.image_column, options.label_column)):
        if column_name(name) not in columns:
            raise UserError(f"{path} has no column {name!r}; it has {', '.join(columns)}.")
    photo_names = (column_name(options.image_column or ""), *_JOINED_COLUMNS, *FILE_COLUMNS)
    photo_column = find_column(columns, photo_names) or columns[0]
    columns.remove(run_column)
    class_column = find_column(columns, (column_name(options.label_column or ""), *_CLASS_COLUMNS))
    others = [name for name in columns if name != photo_column and not _NOT_A_CLASS.search(name)]
    if not class_column and len(others) == 1 and 2 * len({cells[others[0]] for _, cells in rows}) <= len(rows):
        class_column = others[0]
    for number, cells in rows:
        photo = clean_name(cells[photo_column])
        label = normalize_label(clean_name(cells[class_column])) if class_column else "object"
        joined = re.fullmatch(r"(.+\.[a-zA-Z]{3,4})_(.+)", photo) if photo_column in _JOINED_COLUMNS else None
        if joined:
            photo, label = joined.groups()
        runs = normalize_label(cells[run_column].strip())
        if runs not in ("", "-1") and not label:
            raise UserError(f"{path}, line {number}, has runs but no class.")
        yield number, photo, label, "" if runs == "-1" else runs


def read_run_lengths(listing: Listing, options: DataOptions) -> Source | None:
    """Read tables of run-length masks, or return None if there are none."""
    files = [parts for parts in listing.with_suffix([".csv", ".tsv"]) if "submission" not in parts[-1].lower()]
    finder = FileFinder(listing.images if files else [], with_stems=True)
    objects: dict[Parts, list[tuple[int, str, str]]] = defaultdict(list)
    file_of: dict[Parts, Parts] = {}  # the table that lists each photo
    labels = set()
    bad_files = []
    for file in filter(lambda parts: listing.path(parts).is_file(), files):
        for number, name, label, runs in _entries(listing.path(file), options):
            found = finder.find(name, find_split_name(words_of(stem(file))) or "train")
            if len(found) != 1:
                bad_files.append(f"{shown(file)}, line {number}: {not_found(name, found)}")
            elif file_of.setdefault(found[0], file) != file:
                raise UserError(f"{shown(file_of[found[0]])} and {shown(file)} both list {name}. Give one as the data.")
            elif runs:
                labels.add(label)
                objects[found[0]].append((number, label, runs))
    if not file_of and not bad_files:
        return None
    require_one_spelling(labels)
    names = with_background(sort_names(labels))
    values = {name: index for index, name in enumerate(names)}
    file_of_folder = {photo[:-1]: file for photo, file in file_of.items()}
    photos = [photo for photo in listing.images if photo[:-1] in file_of_folder]
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo in photos:
        file = file_of.get(photo) or file_of_folder[photo[:-1]]
        drawing = RunLengthMask(shown(file), str(listing.path(photo)), options.ignore_exif, objects[photo], values)
        split = folder_split(photo) or find_split_name(words_of(stem(file))) or "train"
        splits[split].append(listing.record(photo, mask=drawing))
    notices = photos_left_out(listing.images, set(photos), "a folder that the table refers to")
    if len(photos) > len(file_of):  # Kaggle's tables often have no row for a photo without objects
        notices.append(f"{len(photos) - len(file_of)} photos have no row in the table, so they are all background.")
    return Source.of_drawings("run-length CSV", splits, names, bad_files=bad_files, notices=notices)
