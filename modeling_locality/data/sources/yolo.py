"""Reads YOLO segmentation labels: a text file for each photo, with a class id and an outline on each line."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from ...core.errors import UserError, blaming_input
from ..classes.class_files import content_lines, read_class_names
from ..decoding import shapes
from ..options import DataOptions
from ..records import MAX_CLASSES, Source
from .data_yaml import DataYaml
from .drawn_masks import DrawnMasks
from .listing import Listing, Parts, folded, shown, split_of_photo, stem
from .unused_labels import BOXES_ONLY

MAX_LABEL_BYTES = 2**26
_BOX_NUMBERS = 4
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def _read_lines(path: Path) -> list[tuple[int, list[str]]]:
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_LABEL_BYTES // 2**20} MiB")
    return [(number, line.split()) for number, line in content_lines(path)]


def _shape(words: list[str], names: Sequence[str], size: shapes.Size) -> tuple[str, shapes.Shape | None]:
    with blaming_input("expected a class id and x y pairs, separated by spaces", ValueError):
        index, *numbers = map(float, words)
    if not index.is_integer() or not 0 <= index < len(names):
        raise UserError(f"the class id {words[0]} is outside the {len(names)} names")
    if len(numbers) == _BOX_NUMBERS:
        raise UserError("an object has a box but no outline")
    if len(numbers) % 2 or len(numbers) < 6:
        raise UserError(f"an outline needs at least three x y pairs; got {len(numbers)} numbers")
    points = shapes.checked_points(numbers)
    if points.min() < -0.5 or points.max() > 1.5:
        raise UserError("coordinates must be shares of the photo's size, from 0 to 1")
    return names[int(index)], shapes.polygon_shape([points * size], size)


def _paint(labels: Path | None, names: Sequence[str], canvas: shapes.Canvas) -> None:
    lines = _read_lines(labels) if labels else []
    shapes.require_few_shapes(len(lines))
    objects = []
    for number, words in lines:
        with shapes.errors_in(f"line {number}"):
            objects.append(_shape(words, names, canvas.size))
    canvas.paint(objects)


def _class_names(listing: Listing, described: DataYaml | None, labels: Iterable[Path]) -> list[str]:
    if described and "names" in described.settings:
        return described.class_names()
    lists = listing.named(*_NAME_FILES)
    if lists:
        return read_class_names(listing.path(lists[0]))
    ids = {0}
    for path in labels:
        ids.update(int(words[0]) for _, words in _read_lines(path) if words[0].isdecimal())
    return [f"class {index}" for index in range(min(max(ids), MAX_CLASSES) + 1)]


def label_files(listing: Listing) -> dict[Parts, Parts]:
    """Return each photo's label file: under `labels` in place of the last `images`, beside it, or next door."""
    texts = {folded(parts): parts for parts in listing.with_suffix(".txt")}
    found = {}
    for photo in listing.images if texts else ():
        *folders, name = folded((*photo[:-1], f"{stem(photo)}.txt"))
        keys = [(*folders, name), (*folders[:-1], "labels", name), (*folders, "labels", name)]
        for place, folder in enumerate(folders):
            if folder == "images":
                keys.insert(0, (*folders[:place], "labels", *folders[place + 1 :], name))
        key = next((key for key in keys if key in texts), None)
        if key:
            found[photo] = texts[key]
    return found


def read_yolo(listing: Listing, options: DataOptions, described: DataYaml | None) -> Source | None:
    found = label_files(listing)
    labels = {photo: listing.path(parts) for photo, parts in found.items()}
    if not labels:
        return None
    lines = (words for path in labels.values() for _, words in _read_lines(path))
    first = next(lines, [])
    if not described and not (len(first) > _BOX_NUMBERS and first[0].isdecimal()):
        return None  # these are other text files, such as captions
    if all(len(words) == _BOX_NUMBERS + 1 for words in itertools.chain([first], lines)):
        raise UserError(f"The YOLO labels: {BOXES_ONLY}")

    names = _class_names(listing, described, labels.values())
    split_of = (described and described.split_of) or {photo: split_of_photo(photo) for photo in listing.images}
    labelled = {split for photo, split in split_of.items() if photo in labels}
    drawn = DrawnMasks(listing, options)
    unlisted = [photo for photo, split in split_of.items() if photo not in labels and split in labelled]
    negatives = set(filter(drawn.is_negative, unlisted))
    for photo, split in sorted(split_of.items()):
        paint = partial(_paint, labels.get(photo), names) if photo in labels or photo in negatives else None
        drawn.add(photo, found.get(photo, photo), paint, split)
    drawn.notice_left_out(listing.images, "any split")
    if negatives:
        drawn.notices.append(f"{len(negatives)} photos have no label file, so they are all background.")
    for parts in listing.without(found.values()).with_suffix(".txt"):
        if "labels" in folded(parts[:-1]) and parts[-1].lower() not in _NAME_FILES:
            drawn.bad_files.append(f"{shown(parts)} has no photo")
    return drawn.source("YOLO segmentation", names)
