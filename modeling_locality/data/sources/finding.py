"""Recognising what kind of data a name points to."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from ...core.errors import UserError, some
from ...core.locations import is_hub_id
from ..decoding.photos import LATER_SUFFIXES, UNREAD_SUFFIXES
from ..options import DataOptions
from ..records import Source, SplitChooser, labelled_source
from .archives import unpack
from .cityscapes import read_cityscapes
from .class_folders import read_class_folders
from .coco import read_coco
from .demo import read_demo
from .label_files import METADATA_FILES, read_metadata
from .labelme import read_labelme
from .listing import Listing, shown, suffix
from .mask_folders import add_listed_names, read_mask_folders
from .other_exports import refuse_other_exports
from .own_outputs import without_own_outputs
from .pets import read_pets
from .tiny_imagenet import TINY_IMAGENET_FILE, read_tiny_imagenet
from .voc import read_voc
from .yolo import read_yolo

Wanted = Literal["classes", "masks", "either", "any labels", "photos"]

# The first that recognises a listing reads it.
NAMED_LAYOUTS = (read_cityscapes, read_pets)
SHAPE_LAYOUTS = (read_labelme, read_coco, read_yolo)
_LABEL_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".tsv", ".jsonl")


def find_source(options: DataOptions, wanted: Wanted = "either", choose: SplitChooser | None = None) -> Source:
    """Recognise the data's layout, and list its records.

    Args:
        wanted: With `any labels` a faulty label file is no obstacle, and `photos` lists every photo.
        choose: Picks the only split that will be read, so that a Hub data set's others are not downloaded.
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
    listing = _list(unpack(path) if path.is_file() and path.suffix.lower() == ".zip" else path)
    if options.data_version == 1:
        listing.files = [parts for parts in listing.files if suffix(parts[-1]) not in LATER_SUFFIXES]
    else:
        listing = without_own_outputs(listing)
    unread = [shown(parts) for parts in listing.with_suffix(UNREAD_SUFFIXES)]
    notice = f"{len(unread)} images are in formats that are not read ({some(unread, 3)}). Save them as PNG or TIFF."
    if unread and not listing.images():
        raise UserError(notice)
    source = _read_tables(listing, options) or _read_files(listing, options, wanted)
    source.notices += [notice] if unread else []
    return source


def _list(path: Path) -> Listing:
    """List a folder, one file, or the folder of a label file without the others of its kind."""
    if path.is_dir():
        return Listing.of(path)
    if path.suffix.lower() not in _LABEL_SUFFIXES:
        return Listing(path.parent, [(path.name,)])
    path = path.absolute()
    root = path.parent.parent if path.parent.name.lower() in ("annotations", "labels") else path.parent
    chosen = path.relative_to(root).parts
    return Listing(
        root, [parts for parts in Listing.of(root).files if parts == chosen or suffix(parts[-1]) != suffix(path.name)]
    )


def _read_tables(listing: Listing, options: DataOptions) -> Source | None:
    saved = listing.named(["dataset_dict.json"]) or (listing.with_suffix([".arrow"]) and listing.named(["state.json"]))
    if saved:
        from .tables import read_saved

        return read_saved(Path(listing.path(saved[0])).parent, options)
    # A data set's repository may hold a picture or two for its card.
    if listing.with_suffix([".parquet"]) and len(listing.images()) < 10:
        from .tables import read_parquet

        return read_parquet(listing, options)
    return None


def _first_read(layouts: Iterable[Callable], listing: Listing, options: DataOptions) -> Source | None:
    return next(filter(None, (read(listing, options) for read in layouts)), None)


def _read_files(listing: Listing, options: DataOptions, wanted: Wanted) -> Source:
    if options.streaming:
        raise UserError("`streaming` is for Hub and parquet data. Image files are read one at a time anyway.")
    needs_labels = wanted in ("classes", "masks", "either")
    source = _read_mask_files(listing, options) if listing.images() else None
    if source is not None and not needs_labels:
        left_out = len(listing.images()) - sum(map(len, source.splits.values()))  # type: ignore[arg-type]
        source.notices.append(f"{left_out} images are taken for masks, and left out.")
    if source is None and wanted in ("masks", "either"):
        source = _first_read(SHAPE_LAYOUTS, listing, options)
    if source is None:
        source = _read_classes(listing, options, wanted)
        has_classes = len(source.class_names or ()) > 1
        if wanted == "classes" and not has_classes:
            source = _first_read(SHAPE_LAYOUTS, listing, options) or source
        if wanted == "masks" or (needs_labels and not has_classes and not source.has_masks):
            refuse_other_exports(listing)
    if not any(source.splits.values()):
        faults = f" {some(source.bad_files, 3, '; ')}." if source.bad_files else ""
        raise UserError(f"Found no images or parquet files in {options.data}.{faults}")
    return source


def _read_mask_files(listing: Listing, options: DataOptions) -> Source | None:
    source = _first_read(NAMED_LAYOUTS, listing, options) if options.data_version > 1 else None
    if source is not None:
        return source
    source = read_voc(listing) or read_mask_folders(listing)
    if source is not None and not options.class_names:
        add_listed_names(source, listing, options.data_version)
    return source


def _read_classes(listing: Listing, options: DataOptions, wanted: Wanted) -> Source:
    if wanted == "photos":
        return labelled_source("images", {"train": [listing.record(parts) for parts in listing.images()]})
    label_files = listing.named(METADATA_FILES)
    if suffix(options.data) in (".csv", ".tsv", ".jsonl"):
        label_files = listing.with_suffix([suffix(options.data)])
    if label_files:
        try:
            return read_metadata(listing, label_files, options)
        except UserError:
            if wanted != "any labels":
                raise
    if listing.named([TINY_IMAGENET_FILE]):
        return read_tiny_imagenet(listing)
    return read_class_folders(listing)
