"""Recognises the layout of the data that `--data` points to, and calls its reader."""

import fnmatch
from pathlib import Path
from typing import Literal

from ...core.errors import UserError, some
from ...core.locations import is_hub_id
from ..decoding.photos import UNREAD_SUFFIXES
from ..options import DataOptions
from ..records import Source, SplitChooser
from .archives import unpack
from .class_folders import read_class_folders
from .coco import read_coco
from .demo import read_demo
from .label_files import METADATA_FILES, read_metadata
from .labelme import read_labelme
from .listing import Listing, shown, suffix
from .mask_folders import add_listed_names, read_mask_folders
from .other_exports import refuse_other_exports
from .own_outputs import own_outputs
from .public_sets import read_cityscapes, read_pascal, read_pets
from .yolo import read_yolo

Wanted = Literal["classes", "masks", "either", "any labels", "photos"]

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LABEL_SUFFIXES = (".json", ".yaml", ".yml", *_TABLE_SUFFIXES)
_MAX_CARD_PICTURES = 9  # a repository of parquet files may also hold a few pictures for its card


def find_source(options: DataOptions, wanted: Wanted = "either", choose: SplitChooser | None = None) -> Source:
    """Recognise the data's layout, and list its records.

    Args:
        wanted: What the caller needs. With `any labels`, a faulty label file is ignored. `photos` reads no labels.
        choose: Picks the only split that will be read, so that a Hub data set's other splits are not downloaded.
    """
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
    left_out = own_outputs(listing)
    for pattern in options.ignore_patterns:
        left_out += [parts for parts in listing.files if fnmatch.fnmatchcase(f"/{shown(parts).lower()}", pattern)]
    listing = listing.without(left_out)
    unread = list(map(shown, listing.with_suffix(UNREAD_SUFFIXES)))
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
    return listing.without(set(listing.with_suffix([suffix(path.name)])) - {path.relative_to(root).parts})


def _read_tables(listing: Listing, options: DataOptions) -> Source | None:
    saved = listing.named(["dataset_dict.json"]) or (listing.with_suffix([".arrow"]) and listing.named(["state.json"]))
    if not saved and (not listing.with_suffix([".parquet"]) or len(listing.images) > _MAX_CARD_PICTURES):
        return None
    from .tables import read_parquet, read_saved

    return read_saved(listing.path(saved[0]).parent, options) if saved else read_parquet(listing, options)


def _read_image_files(listing: Listing, options: DataOptions, wanted: Wanted) -> Source:
    if options.streaming:
        raise UserError("`streaming` is for Hub and parquet data. Image files are read one at a time anyway.")
    needs_labels = wanted in ("classes", "masks", "either")
    source = _read_mask_files(listing, options)
    if source is not None and not needs_labels:
        left_out = len(listing.images) - sum(map(len, source.splits.values()))  # type: ignore[arg-type]
        source.notices.append(f"{left_out} images are taken for masks, and left out.")
    if source is None and wanted in ("masks", "either"):
        source = _read_shapes(listing, options)
    if source is None:
        source = _read_classes(listing, options, wanted)
        has_classes = len(source.class_names or ()) > 1
        if wanted == "classes" and not has_classes:
            source = _read_shapes(listing, options) or source
        if wanted == "masks" or (needs_labels and not has_classes and not source.has_masks):
            refuse_other_exports(listing)
    if not any(source.splits.values()):
        faults = f" {some(source.bad_files, 3, '; ')}." if source.bad_files else ""
        raise UserError(f"Found no images or parquet files in {options.data}.{faults}")
    return source


def _read_mask_files(listing: Listing, options: DataOptions) -> Source | None:
    if not listing.images:
        return None
    source = read_cityscapes(listing) or read_pets(listing) or read_pascal(listing) or read_mask_folders(listing)
    if source is not None and source.mask_values is None and not options.class_names:
        add_listed_names(source, listing, options)
    return source


def _read_shapes(listing: Listing, options: DataOptions) -> Source | None:
    return read_labelme(listing, options) or read_coco(listing, options) or read_yolo(listing, options)


def _read_classes(listing: Listing, options: DataOptions, wanted: Wanted) -> Source:
    if wanted == "photos":
        return Source.of_labels("images", {"train": list(map(listing.record, listing.images))})
    label_files = listing.named(METADATA_FILES)
    if suffix(options.data) in _TABLE_SUFFIXES:
        label_files = listing.with_suffix([suffix(options.data)])
    if label_files:
        try:
            return read_metadata(listing, label_files, options)
        except UserError:
            if wanted != "any labels":
                raise
    return read_class_folders(listing)
