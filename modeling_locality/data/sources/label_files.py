"""Labels from `metadata.csv`, `metadata.tsv` or `metadata.jsonl`."""

import io
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.errors import UserError, blaming_input, some
from ...core.storage import read_text
from ..delimited import TableRow, column_name, read_table
from ..options import DataOptions
from ..records import Record, Source, clean_name, labelled_source, split_role
from .listing import Listing, Parts, wrapper_depth

METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "class_name", "category", "target")
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path", "file_path", "filepath")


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
        yield number, name, class_name, split


class _ImageFinder:
    """Finds the image that a row means, whatever its slashes and letter case, or by its bare name if that is unique."""

    def __init__(self, images: list[Parts], folder: Parts) -> None:
        self.matches: dict[tuple[int, str], list[Parts]] = defaultdict(list)
        for parts in images:
            if parts[: len(folder)] == folder:
                path, name = clean_name("/".join(parts[len(folder) :])), clean_name(parts[-1]).casefold()
                for key in enumerate((path, path.casefold(), name, name.rpartition(".")[0])):
                    self.matches[key].append(parts)

    def find(self, name: str) -> list[Parts]:
        name = name.replace("\\", "/").removeprefix("./")
        keys = enumerate((name, *[name.casefold()] * 3))
        return next((self.matches[key] for key in keys if key in self.matches), [])


def read_metadata(listing: Listing, options: DataOptions) -> Source:
    """Labels from metadata files, at the top or in each split's folder. A `split` column also works."""
    images, files = listing.images(), listing.named(METADATA_FILES)
    depth = wrapper_depth([*images, *files])
    if len({parts[:-1] for parts in files}) < len(files):
        raise UserError(f"A folder has several metadata files ({some(['/'.join(f) for f in files])}). Keep one.")
    listed: dict[Parts, tuple[str, str]] = {}
    bad_files = []
    for file in files:
        path, finder = Path(listing.path(file)), _ImageFinder(images, file[:-1])
        for number, name, label, split in _entries(path, options):
            found = finder.find(name)
            if len(found) != 1:
                fault = "several images match" if found else "there is no image"
                bad_files.append(f"{path}, line {number}: {fault} {name!r}")
            elif listed.setdefault(found[0], (label, split)) != (label, split):
                raise UserError(f"{path}, line {number}: {name} is listed again with another label or split.")

    _require_one_spelling({label for label, _ in listed.values()})
    top_folders = {parts[depth] if len(parts) > depth + 1 else "" for parts in listed}
    has_split_folders = any(len(file) > depth + 1 and split_role(file[depth]) for file in files) or all(
        map(split_role, top_folders)
    )
    has_split_column = any(split for _, split in listed.values())
    splits: dict[str, list[Record]] = defaultdict(list)
    for parts in images:
        label, split = listed.get(parts, ("", ""))
        folder = parts[depth] if len(parts) > depth + 1 else ""
        if has_split_column and not split and not split_role(folder):
            bad_files.append(f"{'/'.join(parts)} has no split in the metadata")
            continue
        in_own_split = has_split_folders or has_split_column or (parts not in listed and split_role(folder))
        splits[split.lower() or (folder if folder and in_own_split else "train")].append(
            listing.record(parts, label or None)
        )
    source = labelled_source("images with a metadata file", splits)
    source.bad_files = bad_files
    return source


def _require_one_spelling(labels: set[str]) -> None:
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
