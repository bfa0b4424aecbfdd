"""Labels from `metadata.csv`, `metadata.tsv` or `metadata.jsonl`."""

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.errors import UserError, blaming_input, some, suggest
from ...core.storage import read_text
from ..classes.class_files import require_one_spelling
from ..delimited import TableRow, column_name, read_table
from ..options import DataOptions
from ..records import Record, Source, clean_name, labelled_source, split_role
from .listing import Listing, Parts, shown, wrapper_depth
from .photo_finder import PhotoFinder, not_found

METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "class_name", "category", "target")
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path", "file_path", "filepath")


_MISSING = ("nan", "null", "#n/a", "<na>")  # as pandas, JSON and spreadsheets write it. `NA` and `None` can be classes.
_SPELLINGS = {"training": "train", "testing": "test", **dict.fromkeys(("valid", "validate", "validation"), "val")}


def _label(cell: str) -> str:
    """A column of whole numbers with one gap is saved by pandas as `1.0` and `nan`."""
    return "" if cell.lower() in _MISSING else re.sub(r"^(-?\d+)\.0+$", r"\1", cell)


def _split_key(name: str) -> str:
    """Return one key for all spellings of a split."""
    word = re.sub(r"[-_ ]?(set|data|split)$", "", name.lower().removesuffix("."))
    return _SPELLINGS.get(word, word)


def _jsonl_rows(path: Path) -> Iterator[TableRow]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if not line.strip():
            continue
        with blaming_input(f"{path}, line {number}, is not JSON", json.JSONDecodeError):
            row = json.loads(line)
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number}: each line must be one JSON object.")
        cells = {}
        for key, value in row.items():
            if isinstance(value, list | dict):
                continue  # never a file name or a single label
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            cells[column_name(key)] = "" if value is None else str(value)
        yield number, cells


def _choose(path: Path, columns: Sequence[str], wanted: Sequence[str], fallback: Sequence[str], flag: str) -> str:
    chosen = next((name for name in wanted if name in columns), fallback[0] if len(fallback) == 1 else None)
    if chosen is None:
        raise UserError(f"{path} has no `{wanted[0]}` column; it has {some(columns, 10)}. Name one with `{flag}`.")
    return chosen


def _entries(path: Path, options: DataOptions) -> Iterator[tuple[int, str, str, str]]:
    """(line, file, label, split) for each row."""
    file_columns = [column_name(options.image_column)] if options.image_column else list(_FILE_COLUMNS)
    rows = list(_jsonl_rows(path)) if path.suffix.lower() == ".jsonl" else read_table(path, file_columns)
    if rows is None:
        raise UserError(f"{path} needs a header with a `{file_columns[0]}` column and a label column.")
    if not rows:
        raise UserError(f"{path} has no rows.")
    columns = list(dict.fromkeys(name for _, cells in rows for name in cells))
    file = _choose(path, columns, file_columns, [], "--image_column")
    if options.label_column:
        label = _choose(path, columns, [column_name(options.label_column)], [], "--label_column")
    else:
        label = _choose(
            path, columns, LABEL_COLUMNS, [c for c in columns if c not in (file, "split")], "--label_column"
        )
    for number, cells in rows:
        name, class_name, split = (clean_name(cells.get(column, "")) for column in (file, label, "split"))
        near = "" if not split or split_role(_split_key(split)) else suggest(_split_key(split), ("train", "validation"))
        if near and options.data_version > 1 and "train" not in split.lower() and "val" not in split.lower():
            raise UserError(f"{path}, line {number}: there is no split {split!r}.{near}")
        yield number, name, _label(class_name) if options.data_version > 1 else class_name, split


class _ImageFinder:
    """Finds the image that a row means, whatever its slashes and letter case, or by its bare name if that is unique."""

    def __init__(self, listing: Listing, folder: Parts) -> None:
        self.root, self.folder, images = listing.root.resolve(), folder, listing.images()
        self.by_end = PhotoFinder(images)
        self.matches: dict[tuple[int, str], list[Parts]] = defaultdict(list)
        for parts in images:
            if parts[: len(folder)] == folder:
                path, name = clean_name("/".join(parts[len(folder) :])), clean_name(parts[-1]).casefold()
                for key in enumerate((path, path.casefold(), name, name.rpartition(".")[0])):
                    self.matches[key].append(parts)

    def find(self, name: str) -> list[Parts]:
        name = name.replace("\\", "/").removeprefix("./")
        keys = enumerate((name, *[name.casefold()] * 3))
        return next((self.matches[key] for key in keys if key in self.matches), None) or self._find_elsewhere(name)

    def _find_elsewhere(self, name: str) -> list[Parts]:
        """Follow a path that leaves the folder. One from another machine is matched by its end."""
        if not re.match(r"/|~|\.\./|[A-Za-z]:/", name):
            return []
        # These take any text, where pathlib raises on an unknown user or an overlong name.
        path = os.path.normpath(self.root.joinpath(*self.folder, os.path.expanduser(name)))  # noqa: PTH111
        if not os.path.isfile(path):  # noqa: PTH113
            return self.by_end.find(name)
        real = Path(path).parent.resolve() / Path(path).name
        return [real.relative_to(self.root).parts if real.is_relative_to(self.root) else (str(real.parent), real.name)]


def read_metadata(listing: Listing, files: list[Parts], options: DataOptions) -> Source:
    """Labels from metadata files, at the top or in each split's folder. A `split` column also works."""
    images = listing.images()
    depth = wrapper_depth([*images, *files])
    if len({parts[:-1] for parts in files}) < len(files):
        raise UserError(f"A folder has several metadata files ({some(['/'.join(f) for f in files])}). Keep one.")
    listed: dict[Parts, tuple[str, str]] = {}
    bad_files = []
    for file in files:
        path, finder = Path(listing.path(file)), _ImageFinder(listing, file[:-1])
        for number, name, label, split in _entries(path, options):
            found = finder.find(name)
            if len(found) != 1:
                bad_files.append(f"{path}, line {number}: {not_found(name, found)}")
            elif listed.setdefault(found[0], (label, split)) != (label, split):
                raise UserError(f"{path}, line {number}: {name} is listed again with another label or split.")

    require_one_spelling({label for label, _ in listed.values()})
    top_folders = {parts[depth] if len(parts) > depth + 1 else "" for parts in listed}
    has_split_folders = any(len(file) > depth + 1 and split_role(file[depth]) for file in files) or all(
        map(split_role, top_folders)
    )
    has_split_column = any(split for _, split in listed.values())
    splits: dict[str, list[Record]] = defaultdict(list)
    first_spelling: dict[str, str] = {}
    for parts in [*images, *sorted(listed.keys() - set(images))]:
        label, split = listed.get(parts, ("", ""))
        folder = parts[depth] if len(parts) > depth + 1 else ""
        if has_split_column and not split and not split_role(folder):
            bad_files.append(f"{'/'.join(parts)} has no split in the metadata")
            continue
        in_own_split = has_split_folders or has_split_column or (parts not in listed and split_role(folder))
        split = split.lower().removesuffix(".") or (folder if folder and in_own_split else "train")
        if options.data_version > 1:
            split = first_spelling.setdefault(_split_key(split), split)
        record = listing.record(parts, label or None)
        if Path(parts[0]).is_absolute():  # a name ends up in reports, so it keeps only its own folder
            record = record._replace(name=shown((Path(parts[0]).name, parts[-1])))
        splits[split].append(record)
    source = labelled_source("images with a metadata file", splits)
    source.bad_files = bad_files
    return source
