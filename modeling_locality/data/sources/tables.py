"""Reads Hub data sets, parquet files, WebDataset shards and `save_to_disk` folders."""

import glob
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow.compute
from datasets.utils.file_utils import xopen

from ...core.errors import UserError, blaming_input, some
from .. import records
from ..delimited import find_column
from ..options import DataOptions
from ..records import Encoded, LazyRecords, Record, Records, RecordStream, Source, SplitChooser, clean_name, split_role
from .label_files import LABEL_COLUMNS, ONE_LABEL
from .listing import Listing, Parts, stem, suffix, words_of

_IMAGE_COLUMNS = ("image", "img", "pixel_values", "photo", "jpg", "jpeg", "webp", "png")
_MASK_COLUMNS = ("mask", "annotation", "label", "labels", "segmentation", "segmentation_mask", "semantic_mask")


def read_hub(options: DataOptions, choose: SplitChooser | None = None) -> Source:
    """Read a Hub data set. If `choose` picks a split from their names, only that one's files are downloaded."""
    context = f"{options.data!r} is no local path, and does not load as a Hub data set"
    with blaming_input(context, OSError, RuntimeError, ValueError):  # an unknown subset is a ValueError
        only: dict[str, Any] = {}
        if choose is not None and not options.streaming:
            files = datasets.load_dataset_builder(options.data, options.data_config).config.data_files or {}
            split = choose([str(name) for name in files]) if files else None
            if split is not None:  # `split=` would still download them all
                only = {"data_files": {split: list(files[split])}, "verification_mode": "no_checks"}
        splits = datasets.load_dataset(options.data, options.data_config, streaming=options.streaming, **only)
    return read_tables(splits, options, "a Hub data set")


def read_saved(path: Path, options: DataOptions, id_names: Sequence[str]) -> Source:
    with blaming_input(f"Cannot load {path}", OSError, json.JSONDecodeError, pyarrow.ArrowException):
        saved = datasets.load_from_disk(str(path))
    return read_tables(saved if isinstance(saved, Mapping) else {"train": saved}, options, "a saved data set", id_names)


def read_shards(listing: Listing, shards: list[Parts], options: DataOptions, id_names: Sequence[str]) -> Source:
    """Read parquet or tar files. A folder above a file names its split, or else its name without the shard number."""
    is_parquet = suffix(shards[0][-1]) == ".parquet"
    layout = "parquet files" if is_parquet else "WebDataset shards"
    files: dict[str, list[str]] = defaultdict(list)
    folders: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for parts in shards:
        if options.data_config and options.data_config not in parts[:-1]:
            continue
        name = re.sub(r"[-_.]?\d{3,}(-of-\d+.*)?$|[-_]\d+$", "", stem(parts))
        split = records.find_split_name((*parts[:-1], name, *words_of(name))) or name or "train"
        files[split].append(str(listing.path(parts)))
        folders[split].add(parts[:-1] if split not in parts[:-1] else parts[: parts.index(split)])
    if not files:
        raise UserError(f"{listing.root} has no {layout} in a folder named {options.data_config!r}.")
    subsets = max(folders.values(), key=len)
    if len(subsets) > 1:
        names = some(sorted("/".join(parts) for parts in subsets))
        raise UserError(f"{listing.root} holds several subsets ({names}). Choose one with `--data_config`.")
    load = partial(datasets.load_dataset, "parquet" if is_parquet else "webdataset", streaming=options.streaming)
    # Splits are loaded one at a time. Together, all would take the first one's class names without being renumbered.
    faults = (pyarrow.ArrowException, datasets.exceptions.DatasetsError, ValueError)  # an empty file is a ValueError
    with blaming_input(f"Cannot read the {layout} in {listing.root}", OSError, tarfile.TarError, *faults):
        splits = {name: load(data_files=list(map(glob.escape, paths)), split="train") for name, paths in files.items()}
    return read_tables(splits, options, layout, id_names)


def _holds_images(feature: object) -> bool:
    if isinstance(feature, Mapping):
        return "bytes" in feature
    return isinstance(feature, datasets.Image) or getattr(feature, "dtype", None) in ("binary", "large_binary")


def _choose(candidates: Sequence[str], usual: Sequence[str], what: str, flag: str) -> str | None:
    by_name = {name.lower(): name for name in candidates}
    chosen = find_column(by_name, usual)
    if chosen:
        return by_name[chosen]
    if len(candidates) > 1:
        raise UserError(f"Several columns could hold the {what} ({some(candidates)}). Name one with `{flag}`.")
    return next(iter(candidates), None)


def _find_columns(features: Mapping[str, Any], options: DataOptions, is_main: bool) -> tuple[str, str | None]:
    """Return the image column, and the label or mask column. Only the main split must have `label_column`."""
    for name in (options.image_column, options.label_column if is_main else None):
        if name and name not in features:
            raise UserError(f"The data has no column {name!r}; it has {some(list(features), 10)}.")
    pictures = [name for name, feature in features.items() if _holds_images(feature)]
    image = options.image_column or _choose(pictures, _IMAGE_COLUMNS, "images", "--image_column")
    if image not in pictures:
        raise UserError(f"No column holds images; the data has {some(list(features), 10)}.")
    if options.label_column:
        return image, options.label_column if options.label_column in features else None
    masks = [name for name in pictures if name != image]
    if masks:
        return image, _choose(masks, _MASK_COLUMNS, "masks", "--label_column")
    labels = []
    for name, feature in features.items():
        has_label_name = isinstance(feature, datasets.Value) and name.lower() in (*LABEL_COLUMNS, "cls")
        if has_label_name or isinstance(feature, datasets.ClassLabel):
            labels.append(name)
    lists = [
        name
        for name in features
        if name.lower() in (*LABEL_COLUMNS, "tags") and isinstance(features[name], datasets.List)
    ]
    return image, _choose(labels or lists, LABEL_COLUMNS, "labels", "--label_column")


def _encoded(cell: Mapping[str, Any] | bytes | None) -> Encoded:
    if isinstance(cell, Mapping):
        path = cell.get("path") or ""
        if cell["bytes"] or "://" not in path:
            return cell["bytes"] or path
        with blaming_input(f"Cannot read {path}", OSError), xopen(path, "rb") as file:  # a file in a zip, or on the Hub
            return file.read()
    return b"" if cell is None else cell


@dataclass
class _RowReader:
    """Turns the rows of one split into records. `image` and `target` are column names."""

    split: str
    image: str
    target: str | None
    is_mask: bool
    names: list[str]

    def label(self, value: object) -> str | None:
        if isinstance(value, float):
            value = int(value) if value.is_integer() else None
        if isinstance(value, int) and not isinstance(value, bool):
            if value < 0:  # the Hub marks an unlabelled row with -1
                return None
            return self.names[value] if value < len(self.names) else str(value)
        return None if value is None else clean_name(str(value)) or None

    def __call__(self, row: Mapping[str, Any], index: int) -> Record:
        name = f"{self.split}/{index}"
        image = _encoded(row[self.image])
        if self.target is None or row[self.target] is None:
            return Record(name, image)
        if self.is_mask:
            return Record(name, image, mask=_encoded(row[self.target]))
        return Record(name, image, self.label(row[self.target]))

    def fetch(self, table: datasets.Dataset, index: int) -> Record:
        return self(table[index], index)


def read_tables(splits: Mapping[str, Any], options: DataOptions, layout: str, id_names: Sequence[str] = ()) -> Source:
    """Read a table or stream for each split, and join their classes by name. `id_names` names bare class ids."""
    source = Source(layout=layout, splits={})
    read: dict[str, Records] = {}
    declared: list[str] = []
    found: set[str] = set()
    for position, split in enumerate(sorted(splits, key=lambda name: split_role(name) != "train")):
        table = splits[split]
        features = table.features or datasets.Dataset.from_list(list(table.take(1))).features
        image, target = _find_columns(features, options, is_main=position == 0)
        is_mask = target is not None and _holds_images(features[target])
        if target and not is_mask and not isinstance(features[target], datasets.ClassLabel | datasets.Value):
            advice = f" It holds lists. {ONE_LABEL}" if isinstance(features[target], datasets.List) else ""
            raise UserError(f"Column {target!r} holds neither one label nor a mask per row.{advice}")
        names = []
        if isinstance(features.get(target), datasets.ClassLabel):
            names = records.distinct_names(map(clean_name, features[target].names))
        elif target and not is_mask and "int" in features[target].dtype and id_names:
            names = list(id_names)
        elif target and not is_mask:
            source.label_column = target
        reader = _RowReader(split, image, target, is_mask, names)
        for column in (image, target):
            if isinstance(features.get(column), datasets.Image):
                table = table.cast_column(column, datasets.Image(decode=False))
        table = table.select_columns([column for column in (image, target) if column])
        if isinstance(table, datasets.IterableDataset):
            read[split] = RecordStream(table, reader)
            sample = list(RecordStream(table.take(32), reader))
            is_labelled = any(record.is_labelled for record in sample)
        else:
            read[split] = LazyRecords(partial(reader.fetch, table), range(len(table)))
            is_labelled = target is not None and table.data.column(target).null_count < len(table)
            if is_labelled and not is_mask:
                values = pyarrow.compute.unique(table.data.column(target)).to_pylist()
                labels = set(filter(None, map(reader.label, values)))
                found |= labels
                is_labelled = bool(labels)
        source.has_masks |= is_mask
        declared += names
        if not is_labelled:
            source.unlabelled.add(split)
    source.splits = read
    source.class_names = list(dict.fromkeys(declared + records.sort_names(found))) or None
    return source
