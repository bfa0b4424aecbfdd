"""Pairing photos with masks in the folder layouts that people have."""

import re
from collections import defaultdict
from typing import NamedTuple

from ...core.errors import UserError
from ..records import Record, Source, clean_name, mask_source, split_role
from .listing import Listing, Parts, wrapper_depth

_PHOTO_WORDS = "images?|img_dir|imgs?|photos?|jpegimages|rgb"
_MASK_WORDS = "masks?|labels?|annotations?|annots?|ann_dir|anns?|gts?|ground_?truth|segmentationclass|segmentations?"
_FOLDER = re.compile(
    rf"(?P<before>.*?)[-_ ]?(?:(?P<photo>{_PHOTO_WORDS})|(?P<mask>{_MASK_WORDS}))[-_ ]?(?P<after>.*)", re.IGNORECASE
)
_MASK_SUFFIX = re.compile(r"[-_. ](masks?|labels?|seg|segmentation|gt|annot|annotation|labeltrainids|l|m)$")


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


def read_mask_folders(listing: Listing) -> Source | None:
    """Photos paired with masks by stem, or None if this is not segmentation data."""
    images = listing.images()
    depth = wrapper_depth(images)
    files = [_describe(parts, depth) for parts in images]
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
            return None
        suffixes = {mask.stem.removeprefix(photo_key(mask)[2]) for mask in masks}
        masks = [file for file in files if file.stem.endswith(tuple(suffixes))]
        photos = [file for file in files if not file.stem.endswith(tuple(suffixes))]

    mask_of = _by_key(masks, [photo_key(mask) for mask in masks], "masks")
    photo_of = _by_key(photos, [photo.key() for photo in photos], "photos")
    has_splits = any(photo.split for photo in photos)
    splits: dict[str, list[Record]] = defaultdict(list)
    for key, photo in photo_of.items():
        split = photo.split or (next(iter(photo.folders), "unsorted") if has_splits else "train")
        splits[split].append(listing.record(photo.parts, mask=mask_of[key].parts if key in mask_of else None))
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
