"""Reads LabelMe's JSON file for each photo. Shapes are drawn with Pillow in the file's order, as LabelMe does."""

import base64
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ...core.errors import UserError, blaming_input
from ...core.storage import read_json, read_text
from .. import records
from ..classes.class_files import read_class_names, require_one_spelling
from ..decoding.masks import read_mask
from ..decoding.photos import photo_size
from ..decoding.shapes import blank_mask, checked_points, errors_in, require_few_shapes, require_pixel_coordinates
from ..options import DataOptions
from ..records import Drawing, Encoded, Record, Source, class_name, find_split_name
from .coco import FORMAT_ERRORS, MAX_JSON_BYTES
from .listing import FileFinder, Listing, Parts, folded, not_found, shown, stem

IGNORED_LABEL = "__ignore__"
_LINE_WIDTH = 10  # this and the radius are LabelMe's own values, in pixels
_POINT_RADIUS = 5


def _disc(centre: tuple[float, float], radius: float) -> list[float]:
    return [centre[0] - radius, centre[1] - radius, centre[0] + radius, centre[1] + radius]


def _draw(shape: dict[str, Any], canvas: Image.Image, value: int) -> None:
    kind = shape.get("shape_type") or "polygon"
    pen = ImageDraw.Draw(canvas)
    points = [(x, y) for x, y in checked_points(shape["points"]).tolist()]
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        if len(points) > 2:
            pen.polygon(points, value, value)
    elif kind == "rectangle":  # it may be given by any two opposite corners, or by all four
        xs, ys = zip(*points, strict=True)
        pen.rectangle([min(xs), min(ys), max(xs), max(ys)], value, value)
    elif kind == "circle":
        pen.ellipse(_disc(points[0], math.dist(points[0], points[1])), value, value)
    elif kind in ("point", "points"):
        for point in points:
            pen.ellipse(_disc(point, _POINT_RADIUS), value, value)
    elif kind in ("line", "linestrip"):
        pen.line(points, value, _LINE_WIDTH, joint="curve")
    elif kind == "mask":
        inside = read_mask(base64.b64decode(shape["mask"]), "a mask shape") > 0
        left, top = (round(min(side)) for side in zip(*points, strict=True))
        canvas.paste(value, (left, top), Image.fromarray(inside))
    else:
        raise UserError(f"the shape type {kind!r} is not known")


@dataclass(frozen=True)
class LabelMeShapes(Drawing):
    path: Path
    photo: Encoded
    ignore_exif: bool
    values: Mapping[str, int]  # the mask value of each label

    def draw(self, by_color: bool) -> np.ndarray:
        content = read_json(self.path)
        with errors_in(self.name), blaming_input("not in LabelMe's format", *FORMAT_ERRORS):
            require_few_shapes(len(content["shapes"]))
            if content.get("imageWidth") and content.get("imageHeight"):
                size = int(content["imageWidth"]), int(content["imageHeight"])
            else:
                size = photo_size(self.photo, "its photo", self.ignore_exif)
            canvas = Image.fromarray(blank_mask(size, self.values[IGNORED_LABEL])).copy()
            for shape in content["shapes"]:
                _draw(shape, canvas, self.values.get(class_name(shape["label"], self.name), 0))
            if all(shape.get("shape_type") != "mask" for shape in content["shapes"]):
                require_pixel_coordinates(shape["points"] for shape in content["shapes"])
        return np.asarray(canvas)


def _class_names(listing: Listing, found: set[str]) -> list[str]:
    """Return the classes in the order of LabelMe's `labels.txt`, followed by the `found` labels that it lacks."""
    lists = listing.named(["labels.txt", "class_names.txt", "classes.txt"])
    listed = read_class_names([str(listing.path(lists[0]))]) if lists else []
    require_one_spelling(found)
    names = dict.fromkeys(listed + records.sort_names(found))
    return records.with_background(name for name in names if name != IGNORED_LABEL)


def read_labelme(listing: Listing, options: DataOptions) -> Source | None:
    """Read LabelMe files, or return None if there are none."""
    files = listing.with_suffix([".json"])
    by_stem: dict[Parts, list[Parts]] = defaultdict(list)
    for parts in listing.images:
        by_stem[folded((*parts[:-1], stem(parts)))].append(parts)
    stems = {key[-1:] for key in by_stem}
    likely = [parts for parts in files if not stems or folded((stem(parts),)) in stems]
    if not any('"shapes"' in read_text(listing.path(parts)) for parts in likely[:20]):
        return None

    finder = FileFinder(listing.images)
    values: dict[str, int] = {}  # all drawings share this, and it is filled once every label is known
    labels: set[str] = set()
    labelled: dict[Parts, Record] = {}
    bad_files = []
    for parts in files:
        path = listing.path(parts)
        try:
            content = read_json(path) if path.stat().st_size <= MAX_JSON_BYTES else None
            if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
                continue
            with blaming_input(f"{shown(parts)} is not in LabelMe's format", *FORMAT_ERRORS):
                labels.update(class_name(shape["label"], shown(parts)) for shape in content["shapes"])
                written = str(content.get("imagePath") or "")
                # The photo beside the file comes first, since renaming both leaves `imagePath` out of date.
                found = by_stem.get(folded((*parts[:-1], stem(parts))), [])
                if len(found) != 1:
                    found = finder.find(written, find_split_name(parts[:-1]))
                if len(found) == 1:
                    photo = found[0]
                    image: Encoded = str(listing.path(photo))
                elif content.get("imageData"):
                    photo = parts
                    image = base64.b64decode(content["imageData"])
                else:
                    raise UserError(f"{shown(parts)}: {not_found(written, found)}")
            if photo in labelled:
                raise UserError(f"{shown(parts)} is a second label file for {shown(photo)}")
            drawing = LabelMeShapes(shown(parts), path, image, options.ignore_exif, values)
            labelled[photo] = Record(shown(photo), image, mask=drawing)
        except UserError as error:
            bad_files.append(str(error))

    names = _class_names(listing, labels)
    values |= {name: index for index, name in enumerate(names)}
    values[IGNORED_LABEL] = records.ignored_value(len(names))
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo in sorted({*listing.images, *labelled}):
        splits[find_split_name(photo[:-1]) or "train"].append(labelled.get(photo) or listing.record(photo))
    return Source.of_drawings("LabelMe", splits, names, bad_files=bad_files)
