"""Reads class labels from `metadata.csv`, `metadata.tsv` or `metadata.jsonl`."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from ...core.errors import UserError, some, suggest
from ...core.storage import parse_json, read_text
from ..classes.class_files import require_one_spelling
from ..delimited import TableRow, column_name, find_column, read_table
from ..options import DataOptions
from ..records import SCORED_ROLES, Record, Source, clean_name, split_role
from .listing import FileFinder, Listing, Parts, folder_split, not_found, shown, wrapper_depth

METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "class_name", "category", "target")
_FILE_NAMES = "file_name filename file image image_path path file_path filepath image_id imageid image_name img id"
FILE_COLUMNS = _FILE_NAMES.split()
ONE_LABEL = (
    "Multi-label data is not supported: a classifier gives each photo one label. Keep one label for each photo, or "
    "train a model for each label on a column of its own, which `--label_column` names."
)
_MISSING = ("nan", "null", "#n/a", "<na>")  # an empty cell, as programs write it. `NA` and `None` can be classes.
_FLAGS = {"0", "1", "true", "false", "yes", "no", ""}
_SPELLINGS = {"training": "train", "testing": "test", "valid": "val", "validate": "val", "validation": "val"}


def normalize_label(cell: str) -> str:
    """Undo what pandas does to a column of whole numbers that has a gap: it writes them as `1.0` and `nan`."""
    return "" if cell.lower() in _MISSING else re.sub(r"^(-?\d+)\.0+$", r"\1", cell)


def find_several_labels(source: Source) -> str | None:
    """Return a value of the label column that lists several labels, such as `moss mould` beside `moss` and `mould`.

    Values that may be lists or names, such as `hot dog` beside `dog`, get a notice.
    """
    cells = set(source.class_names or ()) if source.label_column else set()
    words_of = {cell: re.findall(r"[^\s,/+&\[\]'\"]+", cell) for cell in sorted(cells)}
    alone = {words[0] for words in words_of.values() if len(words) == 1}
    # Names of several words usually have more words than there are names. Combinations outnumber their parts.
    are_combinations = len(cells) > len(set(chain(*words_of.values()))) and len(set(map(len, words_of.values()))) > 1
    is_plural = source.label_column in ("labels", "tags")
    for cell, words in words_of.items():
        is_listed = re.search(r"\S\s*[;|]\s*\S|^\[.*,.*\]$", cell)
        are_labels = all(word in alone or word.isdecimal() for word in words) or (is_plural and alone & set(words))
        if is_listed or (len(set(words)) > 1 and (are_labels or are_combinations)):
            return cell
    doubtful = [cell for cell, words in words_of.items() if len(words) > 1 and alone & set(words)]
    if doubtful:
        source.notices.append(f"Each of {some(doubtful, 3)} is read as one class, though it contains another's name.")
    return None


def _split_key(name: str) -> str:
    """Return one key for all spellings of a split."""
    word = re.sub(r"[-_ ]?(set|data|split)$", "", name.lower().removesuffix("."))
    return _SPELLINGS.get(word, word)


def _jsonl_rows(path: Path) -> Iterator[TableRow]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if not line.strip():
            continue
        row = parse_json(line, f"{path}, line {number},")
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number}: each line must be one JSON object.")
        cells = {}
        for key, value in row.items():
            if isinstance(value, list) and column_name(key) in (*LABEL_COLUMNS, "tags"):
                value = ";".join(map(str, value))
            if isinstance(value, list | dict):
                continue  # such a value is neither a file name nor a label
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            cells[column_name(key)] = "" if value is None else str(value)
        yield number, cells


def _choose_column(path: Path, columns: Sequence[str], names: Sequence[str], flag: str) -> str:
    chosen = find_column(columns, names)
    if chosen is None:
        raise UserError(f"{path} has no `{names[0]}` column; it has {some(columns, 10)}. Name one with `{flag}`.")
    return chosen


def _read_rows(path: Path, options: DataOptions) -> tuple[list[TableRow], str, str]:
    """Return a table's rows, its column of file names and its column of labels."""
    file_columns = [column_name(options.image_column)] if options.image_column else FILE_COLUMNS
    rows = list(_jsonl_rows(path)) if path.suffix.lower() == ".jsonl" else read_table(path, file_columns)
    if rows is None:
        raise UserError(f"{path} needs a header with a `{file_columns[0]}` column and a label column.")
    if not rows:
        raise UserError(f"{path} has no rows.")
    columns = list(dict.fromkeys(chain.from_iterable(cells for _, cells in rows)))
    file_column = _choose_column(path, columns, file_columns, "--image_column")
    others = [name for name in columns if name not in (file_column, "split")]
    label_columns = [*LABEL_COLUMNS, *others] if len(others) == 1 else LABEL_COLUMNS
    if options.label_column:
        label_columns = [column_name(options.label_column)]
    elif not find_column(columns, label_columns) and len(others) > 1:
        flags = [
            name
            for name in others
            if {normalize_label(cells.get(name, "").strip().lower()) for _, cells in rows} <= _FLAGS
        ]
        if len(flags) > 1:
            raise UserError(f"{path} has a yes-or-no column for each of {some(flags)}. {ONE_LABEL}")
    return rows, file_column, _choose_column(path, columns, label_columns, "--label_column")


class _ImageFinder:
    """Finds the image that a table's row names, by its path from the table's `folder`, its file name or its stem."""

    def __init__(self, listing: Listing, folder: Parts) -> None:
        self.root = listing.root.resolve()
        self.folder = folder
        self.by_end = FileFinder(listing.images)
        self.matches: dict[tuple[int, str], list[Parts]] = defaultdict(list)  # by (how loose the match is, text)
        for parts in listing.images:
            if parts[: len(folder)] == folder:
                path = clean_name("/".join(parts[len(folder) :]))
                name = clean_name(parts[-1]).casefold()
                for key in enumerate((path, path.casefold(), name, name.rpartition(".")[0])):
                    self.matches[key].append(parts)

    def find(self, name: str) -> list[Parts]:
        name = name.replace("\\", "/").removeprefix("./")
        for key in enumerate([name] + 3 * [name.casefold()]):
            if key in self.matches:
                return self.matches[key]
        if not re.match(r"/|~|\.\./|[A-Za-z]:/", name):
            return []
        # The path leaves the folder. `os.path` takes any text, where pathlib raises on an unknown user or a long name.
        path = os.path.normpath(self.root.joinpath(*self.folder, os.path.expanduser(name)))  # noqa: PTH111
        if not os.path.isfile(path):  # noqa: PTH113
            return self.by_end.find(name)  # it was written on another machine
        real = Path(path).parent.resolve() / Path(path).name
        return [real.relative_to(self.root).parts if real.is_relative_to(self.root) else (str(real.parent), real.name)]


def read_metadata(listing: Listing, files: list[Parts], options: DataOptions) -> Source:
    """Read label files that lie at the top or in each split's folder. They may have a `split` column."""
    if len({parts[:-1] for parts in files}) < len(files):
        raise UserError(f"A folder has several metadata files ({some(list(map(shown, files)))}). Keep one.")
    listed: dict[Parts, tuple[str, str]] = {}  # each image's label and split
    bad_files = []
    for file in files:
        path = listing.path(file)
        finder = _ImageFinder(listing, file[:-1])
        rows, file_column, label_column = _read_rows(path, options)
        for number, cells in rows:
            name, label, split = (clean_name(cells.get(column, "")) for column in (file_column, label_column, "split"))
            label = normalize_label(label)
            is_usual = split_role(_split_key(split)) or re.search("train|val", split.lower())
            if not is_usual and (correction := suggest(_split_key(split), ("train", "validation"))):
                raise UserError(f"{path}, line {number}: there is no split {split!r}.{correction}")
            found = finder.find(name)
            if len(found) != 1:
                bad_files.append(f"{path}, line {number}: {not_found(name, found)}")
            elif listed.setdefault(found[0], (label, split)) != (label, split):
                raise UserError(
                    f"{path}, line {number}: {name} is listed again with another label or split. {ONE_LABEL}"
                )
    require_one_spelling({label for label, _ in listed.values()})

    depth = wrapper_depth(listing.images + files)
    top_folder = {parts: parts[depth] if len(parts) > depth + 1 else "" for parts in (*listing.images, *listed, *files)}
    has_split_folders = any(split_role(top_folder[parts]) for parts in files)
    has_split_folders |= all(split_role(top_folder[parts]) for parts in listed)
    has_split_column = any(split for _, split in listed.values())
    splits: dict[str, list[Record]] = defaultdict(list)
    first_spelling: dict[str, str] = {}
    for parts in listing.images + sorted(listed.keys() - listing.images):
        label, split = listed.get(parts, ("", ""))
        folder = top_folder[parts]
        if has_split_column and not split and not split_role(folder):
            bad_files.append(f"{shown(parts)} has no split in the metadata")
            continue
        split = split.lower().removesuffix(".")
        if not split and (has_split_folders or has_split_column or (parts not in listed and split_role(folder))):
            split = folder
        elif not split and parts not in listed and split_role(folder_split(parts[depth:])) in SCORED_ROLES:
            split = folder  # such as Kaggle's `test_images`
        split = split or "train"
        split = first_spelling.setdefault(_split_key(split), split)
        record = listing.record(parts, label or None)._replace(
            is_guess=bool(label) and listing.guesses.issuperset(files)
        )
        if Path(parts[0]).is_absolute():  # names end up in reports, so this one keeps only its own folder
            record = record._replace(name=shown((Path(parts[0]).name, parts[-1])))
        splits[split].append(record)
    source = Source(layout="images with a metadata file", splits=splits, bad_files=bad_files, label_column=label_column)
    source.is_all_inside = not any(Path(parts[0]).is_absolute() for parts in listed)
    return source
