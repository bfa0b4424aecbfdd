"""PASCAL VOC and PASCAL Context, which list each split's stems in a text file and keep many photos with no mask."""

import re
from collections import defaultdict
from pathlib import Path

from ...core.storage import read_text
from ..classes.mask_rules import VOC_CLASSES
from ..records import Record, Source, mask_source
from .listing import Listing, Parts


def _by_stem(images: list[Parts], folder: str) -> dict[str, Parts]:
    inside = (parts for parts in images if len(parts) > 1 and parts[-2].lower() == folder)
    return {parts[-1].rpartition(".")[0]: parts for parts in inside}


def _split_lists(listing: Listing, folder: str) -> list[Parts]:
    return [
        parts
        for parts in listing.with_suffix([".txt"])
        if [name.lower() for name in parts[-3:-1]] == ["imagesets", folder] and parts[-1].lower() != "trainval.txt"
    ]


def _read(listing: Listing, layout: str, lists: list[Parts], masks: dict[str, Parts]) -> Source:
    photos = _by_stem(listing.images(), "jpegimages")
    splits: dict[str, list[Record]] = defaultdict(list)
    bad_files = []
    for parts in lists:
        name = parts[-1].rpartition(".")[0]
        lines = read_text(Path(listing.path(parts))).splitlines()
        splits.pop(name, None)
        for stem in filter(None, map(str.strip, lines)):
            if stem in photos:
                splits[name].append(listing.record(photos[stem], mask=masks.get(stem)))
            else:
                bad_files.append(f"{stem} is listed in {name}.txt but has no photo")
    source = mask_source(layout, splits)
    source.bad_files = bad_files
    return source


def read_voc(listing: Listing) -> Source | None:
    """Read either layout, or return None if the folder has neither."""
    for variant, layout in (("context", "PASCAL Context's layout"), ("", "PASCAL VOC's layout")):
        lists = _split_lists(listing, f"segmentation{variant}")
        masks = _by_stem(listing.images(), f"segmentationclass{variant}") if lists else {}
        if masks:
            source = _read(listing, layout, lists, masks)
            if not variant and re.search(r"VOC20(07|1[0-2])", listing.path(lists[0])):
                source.class_names = VOC_CLASSES
            return source
    return None
