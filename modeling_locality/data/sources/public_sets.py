"""Reads the public segmentation sets that have layouts of their own: Cityscapes, Oxford Pets and PASCAL."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ...core.errors import UserError
from ..classes.class_files import content_lines
from ..classes.mask_rules import VOC_CLASSES
from ..records import Record, Source, find_split_name
from .listing import Listing, Parts, photos_left_out, shown, stem

# Cityscapes scores these 19 classes, which `labelIds` masks store as these values. It ignores the others up to 33.
_CITYSCAPES_VALUES = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
_CITYSCAPES_NAMES = (
    "road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation, terrain, sky, person, "
    "rider, car, truck, bus, train, motorcycle, bicycle"
)
_CITYSCAPES_MASKS = ("_gtFine_labelIds", "_gtFine_labelTrainIds", "_gtCoarse_labelIds", "_gtCoarse_labelTrainIds")
_PETS_LISTS = {"trainval.txt": "train", "train.txt": "train", "val.txt": "val", "test.txt": "test"}


def _ending_in(listing: Listing, ending: str) -> dict[str, Parts]:
    """Return the images whose stems have this ending, by the rest of their stems."""
    return {stem(parts).removesuffix(ending): parts for parts in listing.images if stem(parts).endswith(ending)}


def _in_folder(listing: Listing, folder: str) -> dict[str, Parts]:
    """Return the images that lie directly in a folder of this lower-case name, by their stems."""
    return {stem(parts): parts for parts in listing.images if len(parts) > 1 and parts[-2].lower() == folder}


def read_cityscapes(listing: Listing) -> Source | None:
    """Read `leftImg8bit/SPLIT/CITY/` with its masks under `gtFine/`, or return None for another layout."""
    ending = next((ending for ending in _CITYSCAPES_MASKS if _ending_in(listing, ending)), None)
    if ending is None:
        return None
    masks = _ending_in(listing, ending)
    photos = _ending_in(listing, "_leftImg8bit")
    if not photos:
        raise UserError("These are Cityscapes' labels alone. Unpack `leftImg8bit` beside them, and give that folder.")
    splits: dict[str, list[Record]] = defaultdict(list)
    for scene, parts in photos.items():
        split = "train_extra" if "train_extra" in parts else find_split_name(reversed(parts[:-1])) or "train"
        # The test split's masks mark only the car's own bonnet and the border.
        splits[split].append(listing.record(parts, mask=None if split == "test" else masks.get(scene)))
    source = Source(layout="Cityscapes' layout", splits=splits, has_masks=True)
    source.class_names = _CITYSCAPES_NAMES.split(", ")
    has_train_ids = ending.endswith("TrainIds")
    source.mask_values = range(19) if has_train_ids else _CITYSCAPES_VALUES
    source.ignored_values = [255] if has_train_ids else sorted({*range(34), 255} - set(_CITYSCAPES_VALUES))
    source.bad_files = [f"{shown(parts)} has no photo" for scene, parts in masks.items() if scene not in photos]
    return source


def _from_stems(
    layout: str, listing: Listing, stems: Mapping[str, list[str]], photos: dict[str, Parts], masks: dict[str, Parts]
) -> Source:
    splits: dict[str, list[Record]] = defaultdict(list)
    bad_files = []
    for split, names in stems.items():
        for name in names:
            if name in photos:
                splits[split].append(listing.record(photos[name], mask=masks.get(name)))
            else:
                bad_files.append(f"{name} is listed in the {split} split but has no photo")
    return Source(layout=layout, splits=splits, has_masks=True, bad_files=bad_files)


def read_pets(listing: Listing) -> Source | None:
    """Read Oxford-IIIT Pets' `images/` and `annotations/trimaps/`, or return None for another layout."""
    masks = _in_folder(listing, "trimaps")
    photos = _in_folder(listing, "images")
    if not masks or not photos:
        return None
    stems = {}
    listed: set[Parts] = set()
    for parts in listing.named(*_PETS_LISTS):
        if parts[-1].lower() != "trainval.txt" or not listing.named("train.txt"):
            names = [line.split()[0] for _, line in content_lines(listing.path(parts)) if not line.startswith("#")]
            stems[_PETS_LISTS[parts[-1].lower()]] = list(dict.fromkeys(names))
            listed.update(photos[name] for name in names if name in photos)
    source = _from_stems("Oxford Pets' layout", listing, stems or {"train": list(photos)}, photos, masks)
    source.class_names = ["pet", "background", "border"]
    source.mask_values = [1, 2, 3]
    if stems:
        source.notices = photos_left_out(photos.values(), listed, "any split's list")
    return source


def read_pascal(listing: Listing) -> Source | None:
    """Read PASCAL Context or VOC, which list each split's stems in `ImageSets/`, or return None for another layout."""
    for variant, layout in (("context", "PASCAL Context's layout"), ("", "PASCAL VOC's layout")):
        lists = []
        for parts in listing.with_suffix(".txt"):
            is_list = re.fullmatch(f"imagesets/segmentation{variant}(aug)?", "/".join(parts[-3:-1]).lower())
            if is_list and not stem(parts).lower().startswith("trainval"):
                lists.append(parts)
        # `SegmentationClassAug` adds masks for the `trainaug` split. VOC's own masks win, since they have a border.
        masks = _in_folder(listing, f"segmentationclass{variant}aug")
        masks |= _in_folder(listing, f"segmentationclass{variant}")
        if lists and masks:
            stems: dict[str, list[str]] = {}
            for parts in sorted(lists, key=lambda parts: not parts[-2].lower().endswith("aug")):
                text = re.sub(r"(?im)^\S*JPEGImages/(\S+)\.\w+.*$", r"\1", listing.text(parts))  # DeepLab's
                stems[stem(parts)] = [line.strip() for line in text.splitlines() if line.strip()]
            source = _from_stems(layout, listing, stems, _in_folder(listing, "jpegimages"), masks)
            if not variant and re.search(r"VOC20(07|1[0-2])", str(listing.path(lists[0]))):
                source.class_names = VOC_CLASSES
            return source
    return None
