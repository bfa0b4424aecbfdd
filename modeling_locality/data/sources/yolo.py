"""YOLO segmentation: a text file for each photo, with a class id and an outline in shares of its size on each line."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import UserError, blaming_input, some
from ...core.storage import read_text
from ...core.yaml_files import MAX_YAML_BYTES, read_mapping
from ..classes.class_files import content_lines, in_id_order, read_class_names
from ..decoding.photos import photo_size
from ..decoding.shapes import (
    Shape,
    blank_mask,
    checked_points,
    naming,
    paint_smaller_on_top,
    polygon_shape,
    require_few_shapes,
)
from ..options import DataOptions
from ..records import (
    MAX_CLASSES,
    Drawing,
    Record,
    Source,
    clean_name,
    distinct_names,
    role_in,
    shapes_source,
    split_role,
    with_background,
)
from .listing import Listing, Parts, photos_left_out, shown, stem
from .other_exports import boxes_only
from .photo_finder import PhotoFinder, folded, path_parts

MAX_LABEL_BYTES = 2**26
_BOX_NUMBERS = 4
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def _read_lines(path: str) -> list[tuple[int, list[str]]]:
    if Path(path).stat().st_size > MAX_LABEL_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_LABEL_BYTES // 2**20} MiB")
    return [(number, line.split()) for number, line in content_lines(Path(path))]


@dataclass(frozen=True)
class YoloShapes(Drawing):
    labels: str | None  # None for a photo of nothing but background
    photo: str
    ignore_exif: bool
    values: Sequence[int]  # by YOLO's class id

    def draw(self, by_color: bool) -> np.ndarray:
        size = photo_size(self.photo, self.photo, self.ignore_exif)
        lines = _read_lines(self.labels) if self.labels else []
        with naming(self.name):
            require_few_shapes(len(lines))
        shapes = []
        for number, words in lines:
            with naming(f"{self.name}, line {number}"):
                shapes.append(self._shape(words, size))
        return paint_smaller_on_top(blank_mask(size, max(self.values)), shapes)

    def _shape(self, words: list[str], size: tuple[int, int]) -> tuple[int, Shape | None]:
        with blaming_input("expected a class id and x y pairs, separated by spaces", ValueError):
            index, *numbers = map(float, words)
        if not index.is_integer() or not 0 <= index < len(self.values):
            raise UserError(f"the class id {words[0]} is outside the {len(self.values)} names")
        if len(numbers) == _BOX_NUMBERS:
            raise UserError("an object has a box but no outline")
        if len(numbers) % 2 or len(numbers) < 6:
            raise UserError(f"an outline needs at least three x y pairs; got {len(numbers)} numbers")
        points = checked_points(numbers)
        if points.min() < -0.5 or points.max() > 1.5:
            raise UserError("coordinates must be shares of the photo's size, from 0 to 1")
        return self.values[int(index)], polygon_shape([points * size], size)


def _read_settings(listing: Listing) -> tuple[str, dict[str, Any]]:
    """Return the name and the contents of the YAML file that has `names`. Every value stays text."""
    found = {}
    for parts in listing.with_suffix([".yaml", ".yml"]):
        path = Path(listing.path(parts))
        text = read_text(path) if path.stat().st_size <= MAX_YAML_BYTES else ""
        if re.search(r"^\W*names\W*:", text.replace("\r", "\n"), re.MULTILINE | re.IGNORECASE):
            found[shown(parts)] = {key.lower(): value for key, value in read_mapping(path).items()}
    if len({repr(settings.get("names")) for settings in found.values()}) > 1:
        raise UserError(f"{some(list(found))} name different classes. Give one of these files as the data.")
    return next(iter(found.items()), ("", {}))


def _class_names(listing: Listing, file: str, settings: Mapping[str, Any], labels: Sequence[str]) -> list[str]:
    names = settings.get("names")
    if not file:
        lists = listing.named(_NAME_FILES)
        if lists:
            return read_class_names([listing.path(lists[0])])
        ids = [int(words[0]) for path in labels for _, words in _read_lines(path) if words[0].isdecimal()]
        return [f"class {index}" for index in range(min(max(ids, default=0), MAX_CLASSES) + 1)]
    if isinstance(names, dict):
        names = in_id_order(list(names.items()), Path(file))
    if not isinstance(names, list) or not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"In {file}, `names` must be a list of names, or a map from ids to names.")
    if str(settings.get("nc", len(names))) != str(len(names)):
        raise UserError(f"{file} has `nc: {settings['nc']}` but {len(names)} names.")
    if "kpt_shape" in settings:
        raise UserError(f"{file} describes keypoints, not outlines. Export the data for segmentation.")
    return distinct_names(map(clean_name, names))


def _label_keys(photo: Parts) -> list[Parts]:
    """Return where a photo's labels may be: under `labels` in place of the last `images`, beside it, or next door."""
    *folders, name = folded((*photo[:-1], f"{stem(photo)}.txt"))
    swapped = [
        (*folders[:place], "labels", *folders[place + 1 :], name)
        for place in reversed(range(len(folders)))
        if folders[place] == "images"
    ]
    return [*swapped, (*folders, name), (*folders[:-1], "labels", name), (*folders, "labels", name)]


def _listed_photos(listing: Listing, entry: str, split: str) -> list[Parts]:
    """Return the photos of a split's folder or text file. Only the end of its path need still be true."""
    images, written = listing.images(), folded(path_parts(entry))
    if entry.lower().endswith(".txt"):
        finder, lists = PhotoFinder(images), PhotoFinder(listing.with_suffix([".txt"])).find(entry)
        lines = read_text(Path(listing.path(lists[0]))).splitlines() if lists else []
        return [found[0] for found in (finder.find(line, split) for line in lines) if len(found) == 1]
    folders = {parts: "/{}/".format("/".join(folded(parts[:-1]))) for parts in images}
    for start in range(len(written)):
        if role_in(written) and not role_in(written[start:]):
            break  # what is left, such as `images`, would fit every split
        inside = [parts for parts in images if f"/{'/'.join(written[start:])}/" in folders[parts]]
        if inside:
            return inside
    return []


def _split_of_photos(listing: Listing, settings: Mapping[str, Any]) -> dict[Parts, str]:
    """A photo that two splits list stays in the first. Without a list, its folder decides."""
    listed: dict[Parts, str] = {}
    for split in sorted(filter(split_role, settings), key=lambda name: split_role(name) != "train"):
        entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
        for entry in (entry for entry in entries if isinstance(entry, str)):
            for photo in _listed_photos(listing, entry, split):
                listed.setdefault(photo, split)
    names = {split_role(name): name for name in listed.values()}
    for photo in listing.images():
        folder = role_in(photo[:-1]) or (None if names else "train")
        if folder and split_role(folder) not in names:
            listed.setdefault(photo, folder)
    return listed


def read_yolo(listing: Listing, options: DataOptions) -> Source | None:
    """Read YOLO labels, or return None if the photos have none."""
    texts = {folded(parts): parts for parts in listing.with_suffix([".txt"])}
    found = {
        photo: next((texts[key] for key in _label_keys(photo) if key in texts), None) for photo in listing.images()
    }
    labels = {photo: listing.path(parts) for photo, parts in found.items() if parts}
    if not labels:
        return None
    file, settings = _read_settings(listing)
    lines = (words for path in labels.values() for _, words in _read_lines(path))
    first = next(lines, [])
    if not file and not (len(first) > _BOX_NUMBERS and first[0].isdecimal()):
        return None  # captions, say
    if all(len(words) == _BOX_NUMBERS + 1 for words in itertools.chain([first], lines)):
        raise UserError(boxes_only("The YOLO labels"))

    own_names = _class_names(listing, file, settings, list(labels.values()))
    names = with_background(own_names)
    ids = {name: index for index, name in enumerate(names)}
    values = [ids.get(name, 0) for name in own_names]
    split_of = _split_of_photos(listing, settings)
    labelled = {split for photo, split in split_of.items() if photo in labels}
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo, split in sorted(split_of.items()):
        name = shown(found[photo] or photo)
        drawing = YoloShapes(name, labels.get(photo), listing.path(photo), options.ignore_exif, values)
        splits[split].append(listing.record(photo, mask=drawing if split in labelled else None))
    source = shapes_source("YOLO segmentation", splits, names)
    source.notices = photos_left_out(listing.images(), split_of, "any split")
    num_empty = sum(photo not in labels and split in labelled for photo, split in split_of.items())
    if num_empty:
        source.notices.append(f"{num_empty} photos have no label file, so they are all background.")
    paired = set(found.values())
    source.bad_files = [
        f"{shown(parts)} has no photo"
        for key, parts in texts.items()
        if "labels" in key[:-1] and parts not in paired and key[-1] not in _NAME_FILES
    ]
    return source
