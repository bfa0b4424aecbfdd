"""Recognises the layout of the data that `--data` points to, and calls its reader."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Literal, cast

import numpy as np

from ...core.errors import UserError, some
from ...core.locations import is_hub_id
from ..decoding.photos import UNREAD_SUFFIXES
from ..options import DataOptions
from ..records import CLASSES_KEY, LazyRecords, Record, RecordStream, Source, SplitChooser
from .class_folders import read_class_folders
from .coco import read_coco
from .data_yaml import YAML_SUFFIXES, DataYaml, read_data_yaml, read_semantic_masks
from .demo import read_demo
from .label_files import LABEL_COLUMNS, METADATA_FILES, read_metadata
from .label_studio import brush_files, read_label_studio
from .labelme import read_labelme
from .listing import Listing, shown, suffix, unpack
from .mask_folders import read_mask_folders
from .own_outputs import own_outputs
from .public_sets import read_cityscapes, read_pascal, read_pets
from .run_lengths import read_run_lengths
from .side_files import add_class_list, apply_split_lists, find_legend
from .unused_labels import require_no_unused_labels
from .yolo import label_files, read_yolo

Wanted = Literal["classes", "masks", "either", "any labels", "photos"]

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LABEL_SUFFIXES = (".json", *YAML_SUFFIXES, *_TABLE_SUFFIXES)
_MAX_CARD_PICTURES = 9  # a repository of parquet files may also hold a few pictures for its card


def find_source(options: DataOptions, wanted: Wanted = "either", choose: SplitChooser | None = None) -> Source:
    """Recognise the data's layout, and list its records.

    Args:
        wanted: What the caller needs. With `any labels`, a faulty label file is ignored. `photos` reads no labels.
        choose: Picks the only split that will be read, so that a Hub data set's other splits are not downloaded.
    """
    source = _read_source(options, wanted, choose)
    if options.unlabeled_photos and source.has_masks and not options.streaming:
        _drop_unlabeled(source, options.unlabeled_photos)
    if _has_unique_labels(source):
        message = f"Nearly every row has a value of its own in the column `{source.label_column}`"
        if wanted == "any labels":
            source.class_names = None
        elif options.label_column or options.class_names or choose:  # a set that is only scored may be like this
            source.notices.append(f"{message}.")
        else:
            raise UserError(f"{message}, so it is not taken for a label. Name the right one with `--label_column`.")
    return source


def _drop_unlabeled(source: Source, photos: Container[str]) -> None:
    """Take the records that have no mask out of the labelled splits, if they are among these `photos`."""
    splits = dict(source.splits)
    for name in splits.keys() - source.unlabelled:
        records = cast(Sequence[Record], splits[name])
        is_kept = [record.mask is not None or record.photo_key not in photos for record in records]
        splits[name] = LazyRecords(records.__getitem__, np.flatnonzero(is_kept))
    source.splits = splits


def _has_unique_labels(source: Source) -> bool:
    """Return whether the label column is really one of ids, captions or masks, with a class for nearly every row."""
    num_rows = 0
    for name, records in source.splits.items():
        if name not in source.unlabelled and not isinstance(records, RecordStream):
            num_rows += len(records)
    fewest_rows = 10 if source.label_column in LABEL_COLUMNS else 4
    return bool(source.label_column) and num_rows >= fewest_rows and len(source.class_names or ()) > 0.8 * num_rows


def _read_source(options: DataOptions, wanted: Wanted, choose: SplitChooser | None) -> Source:
    name = options.data
    if name.startswith("demo:"):
        return read_demo(name)
    path = Path(name).expanduser()
    if not name or not path.exists():
        if not is_hub_id(name) or path.suffix.lower() in (".zip", ".parquet", ".jpg", ".png", *_LABEL_SUFFIXES):
            raise UserError(f"There is no file or folder {name!r}. Give a folder, a zip or a Hub id.")
        from .tables import read_hub  # `datasets` takes seconds to import

        return read_hub(options, choose)

    listing = _list_files(path)
    listing = listing.without(own_outputs(listing))
    unread = list(map(shown, listing.with_suffix(*UNREAD_SUFFIXES)))
    notice = f"{len(unread)} images are in formats that are not read ({some(unread, 3)}). Save them as PNG or TIFF."
    if unread and not listing.images:
        raise UserError(notice)
    source = _read_tables(listing, options) or _read_image_files(listing, options, wanted)
    if unread:
        source.notices.append(notice)
    return source


def _list_files(path: Path) -> Listing:
    """List a folder, a zip or one file. A label file brings its folder, without the other files of its type."""
    if path.is_dir():
        return Listing.of(path)
    if path.suffix.lower() == ".zip":
        return Listing.of(unpack(path))
    if path.suffix.lower() not in _LABEL_SUFFIXES:
        return Listing(path.parent, [(path.name,)])
    path = path.absolute()
    root = path.parent.parent if path.parent.name.lower() in ("annotations", "labels") else path.parent
    listing = Listing.of(root)
    return listing.without(set(listing.with_suffix(suffix(path.name))) - {path.relative_to(root).parts})


def _read_tables(listing: Listing, options: DataOptions) -> Source | None:
    saved = listing.named("dataset_dict.json") or (listing.with_suffix(".arrow") and listing.named("state.json"))
    if not saved and (not listing.with_suffix(".parquet") or len(listing.images) > _MAX_CARD_PICTURES):
        return None
    from .tables import read_parquet, read_saved

    notices: list[str] = []
    legend = None if options.class_names else find_legend(listing, notices)
    id_names = legend.names if legend else []
    if saved:
        source = read_saved(listing.path(saved[0]).parent, options, id_names)
    else:
        source = read_parquet(listing, options, id_names)
    if source.has_masks or source.label_column:
        source.legend = legend
        source.notices += notices
    return source


def _find_data_yaml(listing: Listing, options: DataOptions, wanted: Wanted) -> DataYaml | None:
    is_given = suffix(options.data) in YAML_SUFFIXES
    if wanted == "photos" and not is_given:
        return None
    try:
        described = read_data_yaml(listing, options)
    except UserError:
        has_masks_dir = any("masks_dir" in listing.text(parts) for parts in listing.named("data.yaml"))
        if is_given or not listing.images or (wanted != "any labels" and (has_masks_dir or label_files(listing))):
            raise
        return None  # it is a stray file beside data of another layout
    if is_given and described is None and not listing.images:
        raise UserError(f"{options.data} does not describe a data set. It needs `train`, `val` and `names`.")
    return described


def _read_image_files(listing: Listing, options: DataOptions, wanted: Wanted) -> Source:
    if options.streaming:
        raise UserError("`streaming` is for Hub and parquet data. Image files are read one at a time anyway.")
    described = _find_data_yaml(listing, options, wanted)
    if described:
        listing = described.listing
    needs_labels = wanted in ("classes", "masks", "either")
    num_images = len(listing.images)
    if not needs_labels:
        listing = listing.without(brush_files(listing))
    source = _read_mask_files(listing, described, options)
    if source is not None and not needs_labels:
        left_out = num_images - sum(map(len, source.splits.values()))  # type: ignore[arg-type]
        source.notices.append(f"{left_out} images are taken for masks, and left out.")
    if source is not None and needs_labels:
        source.bad_files += _unread_polygons(listing)
    if source is None and wanted in ("masks", "either"):
        source = _read_shapes(listing, described, options)
    notices = described.notices if described else []
    try:
        source = source or _read_classes(listing, described, options, wanted)
    except UserError as error:  # a YAML file whose splits were not found may be the real cause
        raise UserError(" ".join([*notices, str(error)])) from error

    if not any(source.splits.values()):
        faults = f" {some(source.bad_files, 3, '; ')}." if source.bad_files else ""
        raise UserError(" ".join([f"Found no images or parquet files in {options.data}.{faults}", *notices]))
    source.notices += notices
    if source.has_masks and not (described and "names" in described.settings):
        for parts in listing.named("data.yaml", "data.yml", "dataset.yaml", Path(options.data).name.lower()):
            if suffix(parts[-1]) in YAML_SUFFIXES:
                source.notices.append(f"{shown(parts)} is empty, faulty or has no `names`, so it names no classes.")
    has_own_lists = source.layout.startswith(("PASCAL", "Oxford")) or (described and described.split_of)
    if wanted != "photos" and not has_own_lists:
        apply_split_lists(source, listing)
    return source


def _read_mask_files(listing: Listing, described: DataYaml | None, options: DataOptions) -> Source | None:
    if not listing.images:
        return None
    source = read_semantic_masks(described) if described else None
    source = source or read_label_studio(listing, options) or read_cityscapes(listing) or read_pets(listing)
    if source is not None:
        return source
    is_partly_labelled = bool(options.unlabeled_photos or options.seen.held_out)
    source = read_pascal(listing) or read_mask_folders(listing, is_partly_labelled)
    if source is not None and not options.class_names:
        add_class_list(source, listing)
        if not source.class_names:
            source.legend = find_legend(listing, source.notices)
    return source


def _unread_polygons(listing: Listing) -> list[str]:
    """Return a message for each LabelMe file of `predict` among mask images, since its corrections would be lost."""
    cure = "Give a folder with only one of the two, or correct the files in `predict`'s `masks/` instead"
    messages = []
    for parts in listing.with_suffix(".json"):
        path = listing.path(parts)
        if path.is_file() and path.with_suffix(".png").exists() and CLASSES_KEY.encode() in path.read_bytes():
            messages.append(f"{shown(parts)} has polygons, which cannot be read together with mask images. {cure}")
    return messages


def _read_shapes(listing: Listing, described: DataYaml | None, options: DataOptions) -> Source | None:
    source = read_labelme(listing, options) or read_coco(listing, options) or read_yolo(listing, described, options)
    return source or read_run_lengths(listing, options)


def _read_classes(listing: Listing, described: DataYaml | None, options: DataOptions, wanted: Wanted) -> Source:
    """Read a label file or class folders. If `classes` are wanted and the data has shapes instead, return those."""
    if wanted == "photos":
        return Source(layout="images", splits={"train": list(map(listing.record, listing.images))})
    source = read_class_folders(listing)
    has_classes = len(source.class_names or ()) > 1
    tables = listing.named(*METADATA_FILES)
    if suffix(options.data) in _TABLE_SUFFIXES:
        tables = listing.with_suffix(suffix(options.data))
    try:
        listed = read_metadata(listing, tables, options) if tables else None
        is_stray = listed and has_classes and _has_unique_labels(listed) and not options.label_column
        if listed and not is_stray:  # a table of captions leaves the folders to count
            return listed
        is_confirmed = has_classes and wanted != "masks" and options.class_names
        if not is_confirmed:
            require_no_unused_labels(source, listing, wants_masks=wanted == "masks")
    except UserError:
        if wanted == "any labels":
            if not tables:
                source.class_names = None
            return source
        shapes = _read_shapes(listing, described, options) if wanted == "classes" else None
        if shapes is None:
            raise
        return shapes
    if wanted == "classes" and not has_classes:
        return _read_shapes(listing, described, options) or source
    return source
