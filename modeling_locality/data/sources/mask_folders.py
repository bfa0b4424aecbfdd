"""Pairing photos with masks in the folder layouts that people have."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ...core.errors import UserError, some
from ..classes.class_files import CLASS_FILES, ROBOFLOW_CLASS_FILE, read_class_names
from ..decoding.masks import JoinedMasks, count_values, mask_values, open_mask
from ..records import Drawing, Record, Source, clean_name, mask_source, split_role
from .listing import Listing, Parts, shown, suffix, wrapper_depth

_PHOTO_WORDS = "images?|img_dir|imgs?|photos?|jpegimages|rgb"
_MASK_WORDS = "masks?|labels?|annotations?|annots?|ann_dir|anns?|gts?|ground_?truth|segmentationclass|segmentations?"
_FOLDER = re.compile(
    rf"(?P<before>.*?)[-_ ]?(?:(?P<photo>{_PHOTO_WORDS})|(?P<mask>{_MASK_WORDS}))[-_ ]?(?P<after>.*)", re.IGNORECASE
)
_MASK_SUFFIX = re.compile(r"[-_. ](masks?|labels?|seg|segmentation|gt|annot|annotation|labeltrainids|l|m)$")


_FURTHER_MASK = re.compile(r"(.*[-_. ]mask)[-_ ]?\d+")
_TRAIN_IDS = "_labeltrainids"
_MOST_MASK_VALUES = 64


class _File(NamedTuple):
    parts: Parts
    role: str | None  # "photo" or "mask", if a folder's name says so
    split: str | None
    folders: Parts  # the remaining folders
    stem: str

    def key(self, stem: str | None = None) -> tuple[str | None, Parts, str]:
        return self.split and split_role(self.split), self.folders, stem or self.stem


def _describe(parts: Parts, depth: int) -> _File:
    role = split = None
    folders = []
    for name in parts[depth:-1]:
        match = _FOLDER.fullmatch(name)
        rest = match["before"] + match["after"] if match else name
        if match and role is None and (not rest or split_role(rest)):
            role, split = "mask" if match["mask"] else "photo", split or rest or None
        elif split is None and split_role(name):
            split = name
        else:
            folders.append(name.casefold())
    return _File(parts, role, split, tuple(folders), clean_name(parts[-1].rpartition(".")[0]).casefold())


def add_listed_names(source: Source, listing: Listing, data_version: int) -> None:
    """Take the class names from a list at the top of the data, or from Roboflow's in each split."""
    top = wrapper_depth(listing.images()) + 1
    lists = [parts for parts in listing.named(CLASS_FILES) if len(parts) <= top][:1]
    if not lists and data_version > 1:
        lists = listing.named([ROBOFLOW_CLASS_FILE])
    found = [read_class_names([listing.path(parts)], data_version) for parts in lists]
    if any(names != found[0] for names in found):
        raise UserError(
            f"{some([shown(parts) for parts in lists])} list different classes. Export the splits together."
        )
    if found:
        source.class_names = found[0]
        source.notices.append(f"Class names come from {shown(lists[0])}.")


def read_mask_folders(listing: Listing) -> Source | None:
    """Photos paired with masks by stem, or None if this is not segmentation data."""
    images = listing.images()
    depth = wrapper_depth(images)
    files, further = _set_aside_further_masks([_describe(parts, depth) for parts in images])
    files = _without_raw_stuff_masks(files)
    in_mask_folders = [file for file in files if file.role == "mask"]
    others = [file for file in files if file.role != "mask"]
    keys = {file.key() for file in others}

    def photo_key(mask: _File) -> tuple[str | None, Parts, str]:
        return mask.key() if mask.role == "mask" and mask.key() in keys else mask.key(_MASK_SUFFIX.sub("", mask.stem))

    if in_mask_folders:
        masks, photos = in_mask_folders, others
        # `mask` beside `no_mask` is a pair of classes.
        if not any(file.role == "photo" for file in others) and not any(photo_key(mask) in keys for mask in masks):
            return None
    else:
        masks = [file for file in files if _MASK_SUFFIX.search(file.stem) and photo_key(file) in keys]
        if 4 * len(masks) < len(files):
            return _read_twins(listing, files)
        suffixes = {mask.stem.removeprefix(photo_key(mask)[2]) for mask in masks}
        masks = [file for file in files if file.stem.endswith(tuple(suffixes))]
        photos = [file for file in files if not file.stem.endswith(tuple(suffixes))]

    mask_of = _by_key(masks, [photo_key(mask) for mask in masks], "masks")
    source = _paired(listing, photos, mask_of, further)
    source.has_stuff_train_ids = all(mask.stem.endswith(_TRAIN_IDS) for mask in masks)
    return source


def _set_aside_further_masks(files: list[_File]) -> tuple[list[_File], dict[Parts, list[Parts]]]:
    """Take out each `a_mask_1` that lies beside an `a_mask`. Return the other files, and those by their first mask."""
    by_place = {(file.parts[:-1], file.stem): file.parts for file in files}
    kept, further = [], defaultdict(list)
    for file in files:
        match = _FURTHER_MASK.fullmatch(file.stem)
        first = match and by_place.get((file.parts[:-1], match[1]))
        if first:
            further[first].append(file.parts)
        else:
            kept.append(file)
    return kept, further


def _without_raw_stuff_masks(files: list[_File]) -> list[_File]:
    """mmsegmentation writes `a_labelTrainIds.png` beside COCO-Stuff's own `a.png`."""
    converted = {
        (file.parts[:-1], file.stem.removesuffix(_TRAIN_IDS)) for file in files if file.stem.endswith(_TRAIN_IDS)
    }
    return [file for file in files if file.role != "mask" or (file.parts[:-1], file.stem) not in converted]


def _count_values(listing: Listing, file: _File) -> int:
    try:
        return len(count_values(mask_values(open_mask(listing.path(file.parts), ""), "", by_color=False)))
    except UserError:
        return 0


def _read_twins(listing: Listing, files: list[_File]) -> Source | None:
    """`001.bmp` beside its mask `001.png`. A PNG copy of the photo is told from a mask by its many values."""
    pngs = [file for file in files if suffix(file.parts[-1]) == ".png"]
    photos = {file.key(): file for file in files if suffix(file.parts[-1]) != ".png"}
    twins = [(file, photos[file.key()]) for file in pngs if file.key() in photos]
    if 4 * len(twins) < len(files):
        return None
    counts = [(_count_values(listing, mask), _count_values(listing, photo)) for mask, photo in twins[:5]]
    if 2 * sum(of_mask <= _MOST_MASK_VALUES and of_mask < of_photo for of_mask, of_photo in counts) <= len(counts):
        return None
    others = [file for file in files if suffix(file.parts[-1]) != ".png"]
    return _paired(listing, others, _by_key(pngs, [file.key() for file in pngs], "masks"), {})


def _paired(
    listing: Listing, photos: list[_File], mask_of: dict[tuple, _File], further: Mapping[Parts, list[Parts]]
) -> Source:
    def mask(key: tuple) -> Parts | Drawing | None:
        first = mask_of[key].parts if key in mask_of else None
        if first is None or first not in further:
            return first
        return JoinedMasks(shown(first), [listing.path(parts) for parts in (first, *further[first])])

    photo_of = _by_key(photos, [photo.key() for photo in photos], "photos")
    has_splits = any(photo.split for photo in photos)
    splits: dict[str, list[Record]] = defaultdict(list)
    for key, photo in photo_of.items():
        split = photo.split or (next(iter(photo.folders), "unsorted") if has_splits else "train")
        splits[split].append(listing.record(photo.parts, mask=mask(key)))
    source = mask_source("photos and masks", splits)
    source.bad_files = [f"{'/'.join(mask.parts)} has no photo" for key, mask in mask_of.items() if key not in photo_of]
    if listing.named(["objectinfo150.txt"]):
        source.layout = "ADE20K's layout, where 0 is unlabelled (give `--reduce_labels`)"
    return source


def _by_key(files: list[_File], keys: list, what: str) -> dict:
    found: dict = {}
    for file, key in zip(files, keys, strict=True):
        other = found.setdefault(key, file)
        if other is not file:
            raise UserError(
                f"{'/'.join(other.parts)} and {'/'.join(file.parts)} are two {what} with one stem, so they cannot "
                "be paired. Remove or rename one."
            )
    return found
