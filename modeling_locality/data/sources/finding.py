"""Recognises the layout of the data that `--data` points to, and calls its reader."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Literal, cast

import numpy as np

from ...core.errors import UserError, some
from ...core.locations import is_hub_id
from ..decoding.photos import UNREAD_SUFFIXES
from ..options import DataOptions
from ..records import LazyRecords, Record, RecordStream, Source, SplitChooser
from .class_folders import read_class_folders
from .coco import read_coco
from .data_yaml import YAML_SUFFIXES, DataYaml, read_data_yaml, read_semantic_masks
from .demo import read_demo
from .label_files import LABEL_COLUMNS, METADATA_FILES, ONE_LABEL, find_several_labels, read_metadata
from .label_studio import brush_files, read_label_studio
from .labelme import has_labelme, read_labelme
from .listing import Listing, shown, suffix, unpack
from .mask_folders import MASK_FOLDERS, read_mask_folders
from .one_label_each import one_label_each
from .own_outputs import OwnFiles, find_own_files, read_predicted_masks
from .public_sets import read_cityscapes, read_pascal, read_pets
from .run_lengths import read_run_lengths
from .side_files import add_class_list, apply_split_lists, find_legend
from .unused_labels import require_no_unused_labels
from .yolo import label_files, read_yolo

Wanted = Literal["classes", "masks", "either", "any labels", "photos"]

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LABEL_SUFFIXES = (".json", *YAML_SUFFIXES, *_TABLE_SUFFIXES)
_COCOS_OWN = re.compile(r"instances_(train|val)\d{4}\.json")  # COCO-Stuff's masks include these outlines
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
    if wanted != "photos" and not options.class_names and (cell := find_several_labels(source)):
        if wanted != "any labels":
            raise UserError(
                f"The column `{source.label_column}` holds several labels in one cell, such as {cell!r}. {ONE_LABEL} "
                "If each such cell is the name of one class, list the classes in `--class_names`."
            )
        source.class_names = None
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
        if not is_hub_id(name) or path.suffix.lower() in (".zip", ".parquet", ".tar", ".jpg", ".png", *_LABEL_SUFFIXES):
            raise UserError(f"There is no file or folder {name!r}. Give a folder, a zip or a Hub id.")
        from .tables import read_hub  # `datasets` takes seconds to import

        return read_hub(options, choose)

    listing = _list_files(path)
    own = find_own_files(listing)
    own.results.discard((path.name,) if path.is_file() else ())
    listing = listing.without(own.results.union(*own.masks.values()))
    listing = replace(listing, guesses=frozenset(own.untouched))
    if wanted not in ("masks", "either") and listing.without(own.copies).images:
        listing = listing.without(own.polygons | (own.copies & own.untouched))
    unread = list(map(shown, listing.with_suffix(*UNREAD_SUFFIXES)))
    notice = f"{len(unread)} images are in formats that are not read ({some(unread, 3)}). Save them as PNG or TIFF."
    if unread and not listing.images:
        raise UserError(notice)
    source = _read_tables(listing, options) or _read_image_files(listing, own, options, wanted)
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


def stamp_files(places: Iterable[str], left_out: Path) -> str:
    """Return a hash of the names, sizes and times of the files at these places, outside the folder `left_out`.

    No file is opened, so this is a quick way to tell that nothing has changed. The reverse takes reading the data.
    """
    stamp = blake2b(digest_size=8)
    for place in places:
        path = Path(place).expanduser().resolve()
        listing = Listing(path.parent, [(path.name,)]) if path.suffix.lower() == ".zip" else _list_files(path)
        root = str(listing.root)
        for parts in listing.files:
            name = os.sep.join((root, *parts))  # noqa: PTH118 (pathlib would take most of the time)
            if not name.startswith(f"{left_out}{os.sep}"):
                with suppress(OSError):  # a broken link
                    status = os.stat(name)  # noqa: PTH116
                    stamp.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return stamp.hexdigest()


def _read_tables(listing: Listing, options: DataOptions) -> Source | None:
    saved = listing.named("dataset_dict.json") or (listing.with_suffix(".arrow") and listing.named("state.json"))
    shards = listing.with_suffix(".parquet") or listing.with_suffix(".tar")
    if not saved and (not shards or len(listing.images) > _MAX_CARD_PICTURES):
        return None
    if not saved and listing.images and len(shards) == 1 and suffix(shards[0][-1]) == ".tar":
        return None  # it is the archive that these few photos came in
    from .tables import read_saved, read_shards

    notices: list[str] = []
    legend = None if options.class_names else find_legend(listing, notices)
    id_names = legend.names if legend else []
    if saved:
        source = read_saved(listing.path(saved[0]).parent, options, id_names)
    else:
        source = read_shards(listing, shards, options, id_names)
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


def _read_image_files(listing: Listing, own: OwnFiles, options: DataOptions, wanted: Wanted) -> Source:
    if options.streaming:
        raise UserError(
            "`streaming` is for Hub, parquet and WebDataset data. Image files are read one at a time anyway."
        )
    described = _find_data_yaml(listing, options, wanted)
    given_root = listing.root
    if described:
        listing = replace(described.listing, guesses=listing.guesses)
    if wanted in ("masks", "either"):
        source = _read_masks_and_shapes(listing, own, described, options)
    elif wanted == "classes":
        source = _read_mask_files(listing, described, options)
    else:
        images = listing.images
        listing = listing.without(brush_files(listing))
        source = _read_mask_files(listing, described, options)
        if source is not None:
            photos = {record.name for records in source.splits.values() for record in records}
            masks = [shown(parts) for parts in images if shown(parts) not in photos]
            source.notices.append(f"{len(masks)} images are taken for masks, and left out: {some(masks, 3)}.")
    notices = described.notices if described else []
    try:
        source = source or _read_classes(listing, described, options, wanted)
    except UserError as error:  # a YAML file whose splits were not found may be the real cause
        raise UserError(" ".join([*notices, str(error)])) from error

    if not any(source.splits.values()):
        faults = f" {some(source.bad_files, 3, '; ')}." if source.bad_files else ""
        raise UserError(" ".join([f"Found no images, parquet files or shards in {options.data}.{faults}", *notices]))
    source.notices += notices
    source.is_all_inside &= listing.root.resolve() == given_root.resolve()
    if source.has_masks and not (described and "names" in described.settings):
        for parts in listing.named("data.yaml", "data.yml", "dataset.yaml", Path(options.data).name.lower()):
            if suffix(parts[-1]) in YAML_SUFFIXES:
                source.notices.append(f"{shown(parts)} is empty, faulty or has no `names`, so it names no classes.")
    has_own_lists = source.layout.startswith(("PASCAL", "Oxford")) or (described and described.split_of)
    if wanted != "photos" and not has_own_lists and not source.others:
        apply_split_lists(source, listing)
    return source


def _read_mask_files(listing: Listing, described: DataYaml | None, options: DataOptions) -> Source | None:
    if not listing.images:
        return None
    source = read_semantic_masks(described) if described else None
    source = source or read_label_studio(listing, options) or read_cityscapes(listing) or read_pets(listing)
    if source is not None:
        return source
    is_partly_labelled = bool(options.unlabeled_photos or options.seen.held_out) or has_labelme(listing)
    source = read_pascal(listing) or read_mask_folders(listing, is_partly_labelled)
    if source is not None and not options.class_names:
        add_class_list(source, listing)
        if not source.class_names:
            source.legend = find_legend(listing, source.notices)
    return source


def _read_masks_and_shapes(
    listing: Listing, own: OwnFiles, described: DataYaml | None, options: DataOptions
) -> Source | None:
    """Read every kind of segmentation label in the folder. They may label different photos, or be our guesses."""
    is_one_file = suffix(options.data) in (".json", *_TABLE_SUFFIXES)
    masks = _read_mask_files(listing.without(own.copies), described, options)
    if masks and masks.layout != MASK_FOLDERS and not own.polygons and not own.masks:
        return masks  # a public set or a YAML file says where its labels are
    sources = [masks] if masks else []
    if masks:
        photos = {record.name for records in masks.splits.values() for record in records}
        others = [parts for parts in listing.images if shown(parts) not in photos and parts not in own.copies]
        listing = listing.without(others + [parts for parts in listing.files if _COCOS_OWN.fullmatch(parts[-1])])
    predicted = [] if is_one_file else list(read_predicted_masks(listing, own))
    for read in (read_labelme, read_coco, partial(read_yolo, described=described), read_run_lengths):
        try:
            source = read(listing, options=options)
        except UserError as error:
            if not sources or is_one_file or read is read_labelme:
                raise
            sources[0].notices.append(f"Some other labels are not used. {error}")  # such as boxes beside the masks
            continue
        if source and is_one_file:
            return source
        if source and (sources or predicted):
            # A photo that other files label is neither missing from this format, nor one of its empty photos.
            elsewhere = {record.photo_key for each in sources + predicted for record in _labelled(each)}
            source = read(listing, options=replace(options, unlabeled_photos=options.unlabeled_photos | elsewhere))
        sources += [source] if source else []
    if len(sources) < 2 and not predicted and not own.copies:
        return next(iter(sources), None)
    if not sources:
        photos_alone = {"train": list(map(listing.record, listing.images))}
        sources = [Source(layout="images without labels", splits=photos_alone)]
    return one_label_each(sources + predicted, {str(listing.path(parts)) for parts in own.copies}, options)


def _labelled(source: Source) -> Iterator[Record]:
    return (record for records in source.splits.values() for record in records if record.is_labelled)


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
        shapes = _read_masks_and_shapes(listing, OwnFiles(), described, options) if wanted == "classes" else None
        if shapes is None:
            raise
        return shapes
    if wanted == "classes" and not has_classes:
        return _read_masks_and_shapes(listing, OwnFiles(), described, options) or source
    return source
