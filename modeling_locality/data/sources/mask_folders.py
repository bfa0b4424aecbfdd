"""Pairs photos with mask files by their stems, in the usual folder layouts."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ...core.errors import UserError, some
from ...transforms.masks import read_mask
from ..decoding.masks import count_values
from ..records import Drawing, Record, Source, clean_name, split_role
from .listing import Listing, Parts, shown, stem, suffix, wrapper_depth

MASK_FOLDERS = "photos and masks"
PHOTO_WORDS = "images?|img_dir|imgs?|photos?|jpegimages|rgb"
MASK_WORDS = "masks?|labels?|annotations?|annots?|ann_dir|anns?|gts?|ground_?truth|segmentationclass|segmentations?"
_FOLDER = re.compile(rf"(?P<before>.*?)[-_ ]?(?:{PHOTO_WORDS}|(?P<mask>{MASK_WORDS}))[-_ ]?(?P<after>.*)", re.I)
_MASK_ENDING = re.compile(r"[-_. ](masks?|labels?|seg|segmentation|gt|annot|annotation|labeltrainids|l|m)$")
_VAGUE_ENDING = re.compile(r"[-_. ][lm]$")  # it may as well stand for left or medium
_EXTRA_MASK = re.compile(r"(.*[-_. ]mask)[-_ ]?\d+")
_TRAIN_IDS = "_labeltrainids"
_MAX_MASK_VALUES = 64

_Key = tuple[str | None, Parts, str]  # a photo and its mask have the same split role, other folders and stem


class _File(NamedTuple):
    """An image, with what its path says about it."""

    parts: Parts
    role: str | None  # "photo" or "mask", if a folder's name says so
    split: str | None
    folders: Parts  # the folders that name neither a role nor a split
    stem: str

    def key(self) -> _Key:
        return split_role(self.split), self.folders, self.stem


def _join(paths: Sequence[str], by_color: bool) -> np.ndarray:
    parts = [read_mask(path, path, by_color) for path in paths]
    if len({part.shape for part in parts}) > 1:
        raise UserError(f"The masks {some(paths)} differ in size")
    return reduce(np.maximum, parts)


def _parse_path(parts: Parts, depth: int) -> _File:
    role = split = None
    folders = []
    for name in parts[depth:-1]:
        match = _FOLDER.fullmatch(name)
        rest = match["before"] + match["after"] if match else name  # of `train_masks`, the rest is `train`
        if match and role is None and (not rest or split_role(rest)):
            role = "mask" if match["mask"] else "photo"
            split = split or rest or None
        elif split is None and split_role(name):
            split = name
        else:
            folders.append(name.casefold())
    return _File(parts, role, split, tuple(folders), clean_name(stem(parts)).casefold())


def read_mask_folders(listing: Listing, is_partly_labelled: bool) -> Source | None:
    """Pair photos with masks, or return None if this is not segmentation data."""
    depth = wrapper_depth(listing.images)
    files, extra_masks = _separate_extra_masks([_parse_path(parts, depth) for parts in listing.images])
    masks = [file for file in files if file.role == "mask"]
    photos = [file for file in files if file.role != "mask"]
    photo_keys = {file.key() for file in photos}

    def photo_key(mask: _File) -> _Key:
        if mask.role == "mask" and mask.key() in photo_keys:
            return mask.key()
        return mask._replace(stem=_MASK_ENDING.sub("", mask.stem) or mask.stem).key()

    if masks:
        has_photo_folder = any(file.role == "photo" for file in photos)
        if not has_photo_folder and photo_keys.isdisjoint(map(photo_key, masks)):
            return None  # folders such as `mask` and `no_mask` are classes
    else:
        paired = [file for file in files if _MASK_ENDING.search(file.stem) and photo_key(file) in photo_keys]
        vague = [file for file in paired if _VAGUE_ENDING.search(file.stem)]
        if 2 * sum(_has_few_values(listing, file) for file in vague[:5]) <= len(vague[:5]):
            paired = [file for file in paired if not _VAGUE_ENDING.search(file.stem)]
        fewest_pairs = 1 if is_partly_labelled else len(files) / 4
        if len(paired) < fewest_pairs:
            return _read_png_twins(listing, files, fewest_pairs)
        endings = tuple({mask.stem.removeprefix(photo_key(mask)[2]) for mask in paired})
        masks = [file for file in files if file.stem.endswith(endings)]
        masks = [file for file in masks if photo_key(file) in photo_keys or _has_few_values(listing, file)]
        mask_files = set(masks)
        photos = [file for file in files if file not in mask_files]
    source = _pair(listing, photos, _by_key(masks, photo_key, "masks"), extra_masks)
    source.has_stuff_train_ids = all(mask.stem.endswith(_TRAIN_IDS) for mask in masks)
    return source


def _separate_extra_masks(files: list[_File]) -> tuple[list[_File], dict[Parts, list[Parts]]]:
    """Return the files to pair, and for each `a_mask.png` the masks such as `a_mask_1.png` that belong with it."""
    by_place = {(file.parts[:-1], file.stem): file.parts for file in files}
    kept = []
    extra_masks = defaultdict(list)
    for file in files:
        folder = file.parts[:-1]
        match = _EXTRA_MASK.fullmatch(file.stem)
        # mmsegmentation writes `a_labelTrainIds.png` beside COCO-Stuff's own `a.png`, which it replaces.
        is_replaced = file.role == "mask" and (folder, file.stem + _TRAIN_IDS) in by_place
        if match and (folder, match[1]) in by_place:
            extra_masks[by_place[folder, match[1]]].append(file.parts)
        elif not is_replaced:
            kept.append(file)
    return kept, extra_masks


def distinct_values(listing: Listing, parts: Parts) -> set[int]:
    """Return the values or colours of an image or a NumPy file, or none if it cannot be read as a mask."""
    try:
        if suffix(parts[-1]) == ".npy":
            array = np.load(listing.path(parts), mmap_mode="r")
            return set(np.unique(array).tolist()) if array.ndim > 1 else set()
        return set(count_values(read_mask(str(listing.path(parts)), shown(parts))))
    except (OSError, ValueError, EOFError):  # a `UserError` is a `ValueError`
        return set()


def _has_few_values(listing: Listing, file: _File) -> bool:
    return len(distinct_values(listing, file.parts)) <= _MAX_MASK_VALUES


def _read_png_twins(listing: Listing, files: list[_File], fewest_pairs: float) -> Source | None:
    """Pair `001.bmp` with a mask `001.png` beside it, unless the PNG files are just copies of the photos."""
    pngs = [file for file in files if suffix(file.parts[-1]) == ".png"]
    others = [file for file in files if suffix(file.parts[-1]) != ".png"]
    photos = {file.key(): file.parts for file in others}
    twins = [file for file in pngs if file.key() in photos]
    if len(twins) < fewest_pairs:
        return None
    votes = []
    for file in twins[:5]:  # a mask has few values, and fewer than its photo
        count = len(distinct_values(listing, file.parts))
        votes.append(count <= _MAX_MASK_VALUES and count < len(distinct_values(listing, photos[file.key()])))
    if 2 * sum(votes) <= len(votes):
        return None
    return _pair(listing, others, _by_key(pngs, _File.key, "masks"), {})


def _pair(
    listing: Listing, photos: list[_File], masks: dict[_Key, _File], extra: Mapping[Parts, list[Parts]]
) -> Source:
    photo_of = _by_key(photos, _File.key, "photos")
    has_splits = any(photo.split for photo in photos)
    splits: dict[str, list[Record]] = defaultdict(list)
    for key, photo in photo_of.items():
        split = "train"
        if has_splits:
            split = photo.split or next(iter(photo.folders), "unsorted")
        mask = masks[key].parts if key in masks else None
        record = listing.record(photo.parts, mask=mask)
        if mask is not None and mask in extra:
            paths = [str(listing.path(parts)) for parts in (mask, *extra[mask])]
            record = record._replace(mask=Drawing(shown(mask), partial(_join, paths)))
        splits[split].append(record)
    source = Source(layout=MASK_FOLDERS, splits=splits, has_masks=True)
    source.bad_files = [f"{shown(mask.parts)} has no photo" for key, mask in masks.items() if key not in photo_of]
    if listing.named("objectinfo150.txt"):
        source.layout = "ADE20K's layout, where 0 is unlabelled (give `--reduce_labels`)"
    return source


def _by_key(files: list[_File], key: Callable[[_File], _Key], what: str) -> dict[_Key, _File]:
    found: dict[_Key, _File] = {}
    for file in files:
        other = found.setdefault(key(file), file)
        if other is not file:
            raise UserError(
                f"{shown(other.parts)} and {shown(file.parts)} are two {what} with one stem, so they cannot be paired. "
                "Remove or rename one."
            )
    return found
