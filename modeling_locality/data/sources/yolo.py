"""Reads YOLO segmentation labels: a text file for each photo, with a class id and an outline on each line."""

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
from .. import records
from ..classes.class_files import content_lines, in_id_order, read_class_names
from ..decoding import shapes
from ..decoding.photos import photo_size
from ..options import DataOptions
from ..records import Drawing, Record, Source, find_split_name, split_role
from .listing import FileFinder, Listing, Parts, folded, path_parts, photos_left_out, shown, stem
from .other_exports import boxes_only

MAX_LABEL_BYTES = 2**26
_BOX_NUMBERS = 4
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def _read_lines(path: Path) -> list[tuple[int, list[str]]]:
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_LABEL_BYTES // 2**20} MiB")
    return [(number, line.split()) for number, line in content_lines(path)]


@dataclass(frozen=True)
class YoloShapes(Drawing):
    labels: Path | None  # None for a photo that shows only background
    photo: str
    ignore_exif: bool
    values: Sequence[int]  # the mask value of each of YOLO's class ids

    def draw(self, by_color: bool) -> np.ndarray:
        size = photo_size(self.photo, self.photo, self.ignore_exif)
        lines = _read_lines(self.labels) if self.labels else []
        objects = []
        for number, words in lines:
            with shapes.errors_in(f"{self.name}, line {number}"):
                shapes.require_few_shapes(len(lines))
                objects.append(self._shape(words, size))
        return shapes.paint(size, objects)

    def _shape(self, words: list[str], size: tuple[int, int]) -> tuple[int, shapes.Shape | None]:
        with blaming_input("expected a class id and x y pairs, separated by spaces", ValueError):
            index, *numbers = map(float, words)
        if not index.is_integer() or not 0 <= index < len(self.values):
            raise UserError(f"the class id {words[0]} is outside the {len(self.values)} names")
        if len(numbers) == _BOX_NUMBERS:
            raise UserError("an object has a box but no outline")
        if len(numbers) % 2 or len(numbers) < 6:
            raise UserError(f"an outline needs at least three x y pairs; got {len(numbers)} numbers")
        points = shapes.checked_points(numbers)
        if points.min() < -0.5 or points.max() > 1.5:
            raise UserError("coordinates must be shares of the photo's size, from 0 to 1")
        return self.values[int(index)], shapes.polygon_shape([points * size], size)


def _read_settings(listing: Listing) -> tuple[str, dict[str, Any]]:
    """Return the name and the contents of the YAML file that has `names`. Every value stays text."""
    found = {}
    for parts in listing.with_suffix([".yaml", ".yml"]):
        path = listing.path(parts)
        text = read_text(path) if path.stat().st_size <= MAX_YAML_BYTES else ""
        if re.search(r"^\W*names\W*:", text.replace("\r", "\n"), re.MULTILINE | re.IGNORECASE):
            found[shown(parts)] = {key.lower(): value for key, value in read_mapping(path).items()}
    if len({repr(settings.get("names")) for settings in found.values()}) > 1:
        raise UserError(f"{some(list(found))} name different classes. Give one of these files as the data.")
    return next(iter(found.items()), ("", {}))


def _class_names(listing: Listing, file: str, settings: Mapping[str, Any], labels: Sequence[Path]) -> list[str]:
    names = settings.get("names")
    if not file:
        lists = listing.named(_NAME_FILES)
        if lists:
            return read_class_names([str(listing.path(lists[0]))])
        ids = {0}
        for path in labels:
            ids.update(int(words[0]) for _, words in _read_lines(path) if words[0].isdecimal())
        return [f"class {index}" for index in range(min(max(ids), records.MAX_CLASSES) + 1)]
    if isinstance(names, dict):
        names = in_id_order(list(names.items()), file)
    if not isinstance(names, list) or not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"In {file}, `names` must be a list of names, or a map from ids to names.")
    if str(settings.get("nc", len(names))) != str(len(names)):
        raise UserError(f"{file} has `nc: {settings['nc']}` but {len(names)} names.")
    if "kpt_shape" in settings:
        raise UserError(f"{file} describes keypoints, not outlines. Export the data for segmentation.")
    return records.distinct_names(map(records.clean_name, names))


def _label_keys(photo: Parts) -> list[Parts]:
    """Return where a photo's labels may be: under `labels` in place of the last `images`, beside it, or next door."""
    *folders, name = folded((*photo[:-1], f"{stem(photo)}.txt"))
    keys = [(*folders, name), (*folders[:-1], "labels", name), (*folders, "labels", name)]
    for place, folder in enumerate(folders):
        if folder == "images":
            keys.insert(0, (*folders[:place], "labels", *folders[place + 1 :], name))
    return keys


def _listed_photos(listing: Listing, entry: str, split: str) -> list[Parts]:
    """Return the photos of a split's folder or text file. Only the end of its path need still be true."""
    images = listing.images
    written = folded(path_parts(entry))
    if entry.lower().endswith(".txt"):
        finder = FileFinder(images)
        lists = FileFinder(listing.with_suffix([".txt"])).find(entry)
        lines = read_text(listing.path(lists[0])).splitlines() if lists else []
        return [found[0] for found in (finder.find(line, split) for line in lines) if len(found) == 1]
    folders = {parts: "/{}/".format("/".join(folded(parts[:-1]))) for parts in images}
    for start in range(len(written)):
        if find_split_name(written) and not find_split_name(written[start:]):
            break  # what is left, such as `images`, would fit every split
        inside = [parts for parts in images if f"/{'/'.join(written[start:])}/" in folders[parts]]
        if inside:
            return inside
    return []


def _split_of_photos(listing: Listing, settings: Mapping[str, Any]) -> dict[Parts, str]:
    """Return each photo's split: the first one in the settings that lists it, or else the one that its folder names."""
    listed: dict[Parts, str] = {}
    for split in sorted(filter(split_role, settings), key=lambda name: split_role(name) != "train"):
        entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
        for entry in (entry for entry in entries if isinstance(entry, str)):
            for photo in _listed_photos(listing, entry, split):
                listed.setdefault(photo, split)
    names = {split_role(name): name for name in listed.values()}
    for photo in listing.images:
        folder = find_split_name(photo[:-1]) or (None if names else "train")
        if folder and split_role(folder) not in names:
            listed.setdefault(photo, folder)
    return listed


def read_yolo(listing: Listing, options: DataOptions) -> Source | None:
    """Read YOLO labels, or return None if the photos have none."""
    texts = {folded(parts): parts for parts in listing.with_suffix([".txt"])}
    found = {photo: next((texts[key] for key in _label_keys(photo) if key in texts), None) for photo in listing.images}
    labels = {photo: listing.path(parts) for photo, parts in found.items() if parts}
    if not labels:
        return None
    file, settings = _read_settings(listing)
    lines = (words for path in labels.values() for _, words in _read_lines(path))
    first = next(lines, [])
    if not file and not (len(first) > _BOX_NUMBERS and first[0].isdecimal()):
        return None  # these are other text files, such as captions
    if all(len(words) == _BOX_NUMBERS + 1 for words in itertools.chain([first], lines)):
        raise UserError(boxes_only("The YOLO labels"))

    own_names = _class_names(listing, file, settings, list(labels.values()))
    names = records.with_background(own_names)
    ids = {name: index for index, name in enumerate(names)}
    values = [ids.get(name, 0) for name in own_names]
    split_of = _split_of_photos(listing, settings)
    labelled = {split for photo, split in split_of.items() if photo in labels}
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo, split in sorted(split_of.items()):
        name = shown(found[photo] or photo)
        drawing = YoloShapes(name, labels.get(photo), str(listing.path(photo)), options.ignore_exif, values)
        splits[split].append(listing.record(photo, mask=drawing if split in labelled else None))
    source = Source.of_drawings("YOLO segmentation", splits, names)
    source.notices = photos_left_out(listing.images, split_of, "any split")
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
