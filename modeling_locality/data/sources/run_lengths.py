"""Reads Kaggle's CSV files of run-length masks. Runs are `start length` pairs, counted from 1."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from ...core.errors import UserError
from ..classes.class_files import require_one_spelling
from ..decoding.photos import read_photo
from ..decoding.run_order import ORDERS, folded_runs, likelier_order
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
_ORDER_SAMPLE = 40
_RUNS = re.compile(r"[0-9]{1,12}(\s+[0-9]{1,12})+")

Objects = list[tuple[int, str, str]]  # each object's line in the table, its class and its runs


def _decode(number: int, text: str, num_pixels: int) -> np.ndarray:
    """Return the flat mask of the runs on one line of the table."""
    numbers = np.array(text.split() if _RUNS.fullmatch(text) else [0], dtype=np.int64)
    if len(numbers) % 2:
        raise UserError(f"line {number}: expected pairs of a start and a length; got {text[:30]!r}")
    inside = np.zeros(num_pixels, bool)
    for start, length in numbers.reshape(-1, 2).tolist():
        if start < 1 or start + length > num_pixels + 1:
            raise UserError(f"line {number}: a run lies outside pixels 1 to {num_pixels} of its photo")
        inside[start - 1 : start - 1 + length] = True
    return inside


def _paint(objects: Objects, order: str, canvas: Canvas) -> None:
    shapes = []
    for number, label, text in objects:
        shapes.append((label, pixel_shape(folded_runs(_decode(number, text, canvas.mask.size), canvas.size, order))))
    canvas.paint(shapes)


def _find_order(listing: Listing, objects: dict[Parts, Objects], table: Parts, options: DataOptions) -> str:
    """Return whether the runs count down the `columns` or along the `rows`, from a sample of the masks."""
    votes: Counter[str | None] = Counter()
    photos = sorted(objects)
    for photo in photos[:: 1 + len(photos) // _ORDER_SAMPLE]:
        with suppress(UserError):  # the survey reports a faulty photo or line later
            pixels = read_photo(listing.record(photo), options.ignore_exif, options.intensity)
            flat = np.any([_decode(number, text, pixels[0].numel()) for number, _, text in objects[photo]], axis=0)
            votes[likelier_order(flat, pixels)] += 1
    del votes["either"]
    for order, other in (ORDERS, ORDERS[::-1]):
        if 2 * votes[order] >= votes.total() and votes[order] >= 4 * votes[other]:
            return order
    if re.search("encoded.?pixels", listing.text(table)[:4096], re.IGNORECASE) and not votes["rows"]:
        return "columns"  # this is Kaggle's own name for runs that count down the columns
    raise UserError(
        f"The masks in {shown(table)} do not show whether their runs count down the columns or along the rows. Give "
        "`--run_length_order columns` or `rows`, and look at the sheet of samples that `locality check` writes."
    )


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
    objects: dict[Parts, Objects] = defaultdict(list)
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
    order = options.run_length_order or _find_order(listing, objects, min(file_of.values(), default=()), options)
    if order == "rows" and not options.run_length_order:
        drawn.notices.append("The runs fit their photos when counted along the rows, so they are read that way.")
    file_of_folder = {photo[:-1]: file for photo, file in file_of.items()}
    num_empty = 0
    for photo in listing.images:
        table = file_of.get(photo) or file_of_folder.get(photo[:-1])
        if table:
            split = folder_split(photo) or find_split_name(words_of(stem(table)))
            is_empty = photo not in file_of and drawn.is_negative(photo)
            num_empty += is_empty
            paint = partial(_paint, objects[photo], order) if photo in file_of or is_empty else None
            drawn.add(photo, table, paint, split)
    drawn.notice_left_out(listing.images, "a folder that the table refers to")
    if num_empty:  # Kaggle's tables often have no row for a photo without objects
        drawn.notices.append(f"{num_empty} photos have no row in the table, so they are all background.")
    return drawn.source("run-length CSV", sort_names(labels))
