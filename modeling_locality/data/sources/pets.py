"""Oxford-IIIT Pets: `images/`, `annotations/trimaps/`, and each split's stems in a text file."""

from pathlib import Path

from ..classes.class_files import content_lines
from ..options import DataOptions
from ..records import Source, mask_source
from .listing import Listing, photos_left_out, stem

CLASSES = {1: "pet", 2: "background", 3: "border"}
_LISTS = {"trainval.txt": "train", "train.txt": "train", "val.txt": "val", "test.txt": "test"}


def read_pets(listing: Listing, options: DataOptions) -> Source | None:
    images = listing.images()
    masks = {stem(parts): parts for parts in images if parts[-2:-1] == ("trimaps",)}
    photos = {stem(parts): parts for parts in images if parts[-2:-1] == ("images",)}
    if not masks or not photos:
        return None
    lists = {parts[-1].lower(): parts for parts in listing.named(_LISTS)}
    if "train.txt" in lists:
        lists.pop("trainval.txt", None)
    stems = {
        _LISTS[name]: [line.split()[0] for _, line in content_lines(Path(listing.path(parts))) if line[0] != "#"]
        for name, parts in lists.items()
    } or {"train": list(photos)}
    splits = {
        split: [listing.record(photos[name], mask=masks.get(name)) for name in dict.fromkeys(names) if name in photos]
        for split, names in stems.items()
    }
    source = mask_source("Oxford Pets' layout", splits)
    source.class_names, source.mask_values = list(CLASSES.values()), list(CLASSES)
    listed = {name for names in stems.values() for name in names}
    source.bad_files = [f"{name} is listed in a split but has no photo" for name in sorted(listed - photos.keys())]
    source.notices = photos_left_out(
        photos.values(), {photos[name] for name in listed if name in photos}, "any split's list"
    )
    return source
