"""Recognising what kind of data a name points to."""

from pathlib import Path

from ...core.errors import UserError
from ...core.locations import is_hub_id
from ..classes.class_files import CLASS_FILES, read_class_names
from ..options import DataOptions
from ..records import Source, SplitChooser, labelled_source
from .archives import unpack
from .class_folders import read_class_folders
from .demo import read_demo
from .label_files import METADATA_FILES, read_metadata
from .listing import Listing, wrapper_depth
from .mask_folders import read_mask_folders
from .tiny_imagenet import TINY_IMAGENET_FILE, read_tiny_imagenet
from .voc import read_voc


def find_source(options: DataOptions, labels: str = "required", choose: SplitChooser | None = None) -> Source:
    """`labels` may be `optional`, so that a faulty label file is no obstacle, or `unused`, to list every photo."""
    name = options.data
    if name.startswith("demo:"):
        return read_demo(name)
    path = Path(name).expanduser()
    if not name or not path.exists():
        if not is_hub_id(name) or path.suffix.lower() in (".zip", ".parquet", ".jpg", ".png"):
            raise UserError(f"There is no file or folder {name!r}. Give a folder, a zip or a Hub id.")
        from .tables import read_hub  # `datasets` takes seconds to import

        return read_hub(options, choose)
    if path.is_file() and path.suffix.lower() == ".zip":
        path = unpack(path)
    return _read_listing(Listing.of(path) if path.is_dir() else Listing(path.parent, [(path.name,)]), options, labels)


def _read_listing(listing: Listing, options: DataOptions, labels: str) -> Source:
    images = listing.images()
    saved = listing.named(["dataset_dict.json"]) or (listing.with_suffix([".arrow"]) and listing.named(["state.json"]))
    if saved:
        from .tables import read_saved

        return read_saved(Path(listing.path(saved[0])).parent, options)
    # A data set's repository may hold a picture or two for its card.
    if listing.with_suffix([".parquet"]) and len(images) < 10:
        from .tables import read_parquet

        return read_parquet(listing, options)
    if not images:
        raise UserError(f"Found no images or parquet files in {options.data}.")
    if options.streaming:
        raise UserError("`streaming` is for Hub and parquet data. Image files are read one at a time anyway.")

    source = read_voc(listing) or read_mask_folders(listing)
    if source is not None:
        top = wrapper_depth(images) + 1
        lists = [parts for parts in listing.named(CLASS_FILES) if len(parts) <= top]
        if lists and not options.class_names:
            source.class_names = read_class_names([listing.path(lists[0])])
            source.notices.append(f"Class names come from {'/'.join(lists[0])}.")
        if labels != "required":
            left_out = len(images) - sum(map(len, source.splits.values()))  # type: ignore[arg-type]
            source.notices.append(f"{left_out} images are taken for masks, and left out.")
        return source
    if labels == "unused":
        return labelled_source("images", {"train": [listing.record(parts) for parts in images]})
    if listing.named(METADATA_FILES):
        try:
            return read_metadata(listing, options)
        except UserError:
            if labels == "required":
                raise
    if listing.named([TINY_IMAGENET_FILE]):
        return read_tiny_imagenet(listing)
    return read_class_folders(listing)
