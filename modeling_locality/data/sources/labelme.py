"""LabelMe: a JSON file for each photo. Its shapes are drawn with Pillow in the file's order, as LabelMe draws them."""

import base64
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ...core.errors import UserError, blaming_input
from ...core.storage import Json, read_json, read_text
from ..classes.class_files import read_class_names, require_one_spelling
from ..decoding.masks import mask_values, open_mask
from ..decoding.photos import photo_size
from ..decoding.shapes import blank_mask, checked_points, naming, require_few_shapes
from ..options import DataOptions
from ..records import (
    Drawing,
    Encoded,
    Record,
    Source,
    clean_name,
    ignored_value,
    role_in,
    shapes_source,
    sort_names,
    stored_name,
    with_background,
)
from .coco import MAX_JSON_BYTES
from .listing import Listing, Parts, shown, stem
from .photo_finder import PhotoFinder, folded, not_found

IGNORED_LABEL = "__ignore__"
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # LabelMe's
_FAULTS = (KeyError, TypeError, ValueError, AttributeError, IndexError)


def _read_file(path: str) -> Json | None:
    if Path(path).stat().st_size > MAX_JSON_BYTES:
        return None
    content = read_json(Path(path))
    return content if isinstance(content, dict) and isinstance(content.get("shapes"), list) else None


def _disc(centre: tuple[float, float], radius: float) -> list[float]:
    return [centre[0] - radius, centre[1] - radius, centre[0] + radius, centre[1] + radius]


def _draw(shape: Json, canvas: Image.Image, value: int) -> None:
    kind, pen = shape.get("shape_type") or "polygon", ImageDraw.Draw(canvas)
    points = [(x, y) for x, y in checked_points(shape["points"]).tolist()]
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        if len(points) > 2:
            pen.polygon(points, value, value)
    elif kind == "rectangle":  # from any corner to its opposite, or by all four
        xs, ys = zip(*points, strict=True)
        pen.rectangle([min(xs), min(ys), max(xs), max(ys)], value, value)
    elif kind == "circle":
        pen.ellipse(_disc(points[0], math.dist(points[0], points[1])), value, value)
    elif kind == "point":
        pen.ellipse(_disc(points[0], _POINT_RADIUS), value, value)
    elif kind in ("line", "linestrip"):
        pen.line(points, value, _LINE_WIDTH)
    elif kind == "mask":
        inside = mask_values(open_mask(base64.b64decode(shape["mask"]), "a mask shape"), "a mask shape", False) > 0
        left, top = (int(min(side)) for side in zip(*points, strict=True))
        canvas.paste(value, (left, top), Image.fromarray(inside))
    else:
        raise UserError(f"the shape type {kind!r} is not known")


@dataclass(frozen=True)
class LabelMeShapes(Drawing):
    path: str
    photo: Encoded
    ignore_exif: bool
    values: Mapping[str, int]  # by label

    def draw(self, by_color: bool) -> np.ndarray:
        content = read_json(Path(self.path))
        with naming(self.name), blaming_input("not in LabelMe's format", *_FAULTS):
            require_few_shapes(len(content["shapes"]))
            if content.get("imageWidth") and content.get("imageHeight"):
                size = int(content["imageWidth"]), int(content["imageHeight"])
            else:
                size = photo_size(self.photo, "its photo", self.ignore_exif)
            canvas = Image.fromarray(blank_mask(size, self.values[IGNORED_LABEL])).copy()
            for shape in content["shapes"]:
                _draw(shape, canvas, self.values.get(clean_name(str(shape["label"])), 0))
        return np.asarray(canvas)


def _class_names(listing: Listing, found: set[str]) -> list[str]:
    """Follow LabelMe's `labels.txt` if there is one. Labels that it lacks come after, sorted."""
    lists = listing.named(["labels.txt", "class_names.txt", "classes.txt"])
    listed = read_class_names([listing.path(lists[0])]) if lists else []
    require_one_spelling(found)
    return with_background(name for name in dict.fromkeys([*listed, *sort_names(found)]) if name != IGNORED_LABEL)


def read_labelme(listing: Listing, options: DataOptions) -> Source | None:
    """Read LabelMe files, or return None if there are none."""
    images, files = listing.images(), listing.with_suffix([".json"])
    by_stem: dict[Parts, list[Parts]] = defaultdict(list)
    for parts in images:
        by_stem[folded((*parts[:-1], stem(parts)))].append(parts)
    stems = {key[-1] for key in by_stem}
    likely = [parts for parts in files if not images or folded((stem(parts),))[0] in stems]
    if not any('"shapes"' in read_text(Path(listing.path(parts))) for parts in likely[:20]):
        return None

    finder, values, labels, bad_files = PhotoFinder(images), dict[str, int](), set[str](), []
    records: dict[Parts, Record] = {}
    for parts in files:
        path = listing.path(parts)
        try:
            content = _read_file(path)
            if content is None:
                continue
            with blaming_input(f"{shown(parts)} is not in LabelMe's format", *_FAULTS):
                labels.update(stored_name(shape["label"], shown(parts)) for shape in content["shapes"])
                written = str(content.get("imagePath") or "")
                # A photo renamed together with its JSON leaves `imagePath` stale.
                beside = by_stem.get(folded((*parts[:-1], stem(parts))), [])
                found = beside if len(beside) == 1 else finder.find(written, role_in(parts[:-1]))
                if len(found) != 1 and not content.get("imageData"):
                    raise UserError(f"{shown(parts)}: {not_found(written, found)}")
                photo = found[0] if len(found) == 1 else parts
                image = listing.path(photo) if len(found) == 1 else base64.b64decode(content["imageData"])
            if photo in records:
                raise UserError(f"{shown(parts)} is a second label file for {shown(photo)}")
        except UserError as error:
            bad_files.append(str(error))
            continue
        records[photo] = Record(
            shown(photo), image, mask=LabelMeShapes(shown(parts), path, image, options.ignore_exif, values)
        )

    names = _class_names(listing, labels)
    values |= {name: index for index, name in enumerate(names)} | {IGNORED_LABEL: ignored_value(len(names))}
    splits: dict[str, list[Record]] = defaultdict(list)
    for photo in sorted({*images, *records}):
        splits[role_in(photo[:-1]) or "train"].append(records.get(photo) or listing.record(photo))
    source = shapes_source("LabelMe", splits, names)
    source.bad_files = bad_files
    return source
