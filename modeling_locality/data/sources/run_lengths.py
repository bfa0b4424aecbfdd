"""Reads Kaggle's CSV files of run-length masks. Runs are `start length` pairs, counted from 1 down the columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...core.errors import UserError
from ..classes.class_files import require_one_spelling
from ..decoding.shapes import Canvas, pixel_shape
from ..delimited import column_name, find_column, read_table
from ..options import DataOptions
from ..records import Source, clean_name, find_split_name, sort_names
from .drawn_masks import DrawnMasks
from .label_files import FILE_COLUMNS, LABEL_COLUMNS, normalize_label
from .listing import FileFinder, Listing, Parts, folder_split, not_found, shown, stem, words_of

_RUN_NAMES = "encodedpixels encoded_pixels rle rle_mask mask_rle encoding segmentation annotation mask pixels"
_RUN_COLUMNS = _RUN_NAMES.split()
_RUN_HEADER = re.compile("|".join(_RUN_COLUMNS).encode(), re.IGNORECASE)
_JOINED_COLUMNS = ("imageid_classid", "image_label")  # their cells are like `a.jpg_2`
_CLASS_COLUMNS = (*LABEL_COLUMNS, "classid", "class_id", "category_id", "categoryid", "organ", "cell_type", "defect")
_NOT_A_CLASS = re.compile("width|height|size|usage|split|fold|id$")
_RUNS = re.compile(r"[0-9]{1,12}(\s+[0-9]{1,12})+")


def _paint(objects: Sequence[tuple[int, str, str]], canvas: Canvas) -> None:
    shapes = []
    for number, label, text in objects:
        numbers = np.array(text.split() if _RUNS.fullmatch(text) else [0], dtype=np.int64)
        if len(numbers) % 2:
            raise UserError(f"line {number}: expected pairs of a start and a length; got {text[:30]!r}")
        inside = np.zeros(canvas.mask.size, np.uint8)
        for start, length in numbers.reshape(-1, 2).tolist():
            if start < 1 or start + length > inside.size + 1:
                raise UserError(f"line {number}: a run lies outside pixels 1 to {inside.size} of its photo")
            inside[start - 1 : start - 1 + length] = 1
        shapes.append((label, pixel_shape(inside.reshape(canvas.size).T)))
    canvas.paint(shapes)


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
    files = [parts for parts in listing.with_suffix(".csv", ".tsv") if "submission" not in parts[-1].lower()]
    finder = FileFinder(listing.images if files else [], with_stems=True)
    objects: dict[Parts, list[tuple[int, str, str]]] = defaultdict(list)
    file_of: dict[Parts, Parts] = {}  # the table that lists each photo
    labels = set()
    drawn = DrawnMasks(listing, options)
    for file in filter(lambda parts: listing.path(parts).is_file(), files):
        for number, name, label, runs in _entries(listing.path(file), options):
            found = finder.find(name, find_split_name(words_of(stem(file))) or "train")
            if len(found) != 1:
                drawn.bad_files.append(f"{shown(file)}, line {number}: {not_found(name, found)}")
            elif file_of.setdefault(found[0], file) != file:
                raise UserError(f"{shown(file_of[found[0]])} and {shown(file)} both list {name}. Give one as the data.")
            elif runs:
                labels.add(label)
                objects[found[0]].append((number, label, runs))
    if not file_of and not drawn.bad_files:
        return None
    require_one_spelling(labels)
    file_of_folder = {photo[:-1]: file for photo, file in file_of.items()}
    num_empty = 0
    for photo in listing.images:
        table = file_of.get(photo) or file_of_folder.get(photo[:-1])
        if table:
            split = folder_split(photo) or find_split_name(words_of(stem(table)))
            is_empty = photo not in file_of and drawn.is_negative(photo)
            num_empty += is_empty
            paint = partial(_paint, objects[photo]) if photo in file_of or is_empty else None
            drawn.add(photo, shown(table), paint, split)
    drawn.notice_left_out(listing.images, "a folder that the table refers to")
    if num_empty:  # Kaggle's tables often have no row for a photo without objects
        drawn.notices.append(f"{num_empty} photos have no row in the table, so they are all background.")
    return drawn.source("run-length CSV", sort_names(labels))
