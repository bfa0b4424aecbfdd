"""Reads LabelMe's JSON file for each photo. Shapes are drawn with Pillow in the file's order, as LabelMe does."""

import base64
import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ...core.errors import UserError, blaming_input
from ...core.storage import read_json
from ...transforms.masks import read_mask
from ..classes.class_files import read_class_names, require_one_spelling
from ..decoding.shapes import Canvas, checked_points, require_few_shapes, require_pixel_coordinates
from ..options import DataOptions
from ..records import CLASSES_KEY, GUESS_KEY, Source, class_name, find_split_name, guess_digest, sort_names
from .drawn_masks import FORMAT_ERRORS, DrawnMasks
from .listing import FileFinder, Listing, Parts, folded, not_found, shown, stem

IGNORED_LABEL = "__ignore__"
_POINTS = {"point", "points"}
_STROKES = (*_POINTS, "line", "linestrip")
_RADIUS = 5  # of a point, and half a line's width; this is LabelMe's own value, in pixels
# Training shrinks a photo to about 400 px and scores every fourth pixel, which a sparse label must survive.
_SPARSE_RADIUS_SHARE = 0.012  # of the photo's shorter side
_MIN_SPARSE_RADIUS = 3


def _disc(centre: tuple[float, float], radius: float) -> list[float]:
    return [centre[0] - radius, centre[1] - radius, centre[0] + radius, centre[1] + radius]


def _draw(shape: dict[str, Any], image: Image.Image, value: int, radius: int) -> None:
    kind = shape.get("shape_type") or "polygon"
    pen = ImageDraw.Draw(image)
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
            pen.ellipse(_disc(point, radius), value, value)
    elif kind in ("line", "linestrip"):
        pen.line(points, value, 2 * radius, joint="curve")
    elif kind == "mask":
        inside = read_mask(base64.b64decode(shape["mask"]), "a mask shape") > 0
        left, top = (round(min(side)) for side in zip(*points, strict=True))
        image.paste(value, (left, top), Image.fromarray(inside))
    else:
        raise UserError(f"the shape type {kind!r} is not known")


def _paint(path: Path, is_sparse: bool, canvas: Canvas) -> None:
    shapes = read_json(path)["shapes"]
    require_few_shapes(len(shapes))
    image = Image.fromarray(canvas.mask).copy()
    radius = max(round(_SPARSE_RADIUS_SHARE * min(canvas.size)), _MIN_SPARSE_RADIUS) if is_sparse else _RADIUS
    with blaming_input("not in LabelMe's format", *FORMAT_ERRORS):
        for shape in shapes:
            _draw(shape, image, canvas.values.get(class_name(shape["label"], path), 0), radius)
        if all(shape.get("shape_type") != "mask" for shape in shapes):
            require_pixel_coordinates(shape["points"] for shape in shapes)
    canvas.mask = np.asarray(image)


def has_labelme(listing: Listing) -> bool:
    files = listing.with_suffix(".json")
    stems = {folded((stem(parts),)) for parts in listing.images} if files else set()
    likely = [parts for parts in files if not stems or folded((stem(parts),)) in stems]
    return any('"shapes"' in listing.text(parts) for parts in likely[:20])


def read_labelme(listing: Listing, options: DataOptions) -> Source | None:
    if not has_labelme(listing):
        return None
    by_stem: dict[Parts, list[Parts]] = defaultdict(list)
    for parts in listing.images:
        by_stem[folded((*parts[:-1], stem(parts)))].append(parts)
    finder = FileFinder(listing.images)
    drawn = DrawnMasks(listing, options)
    labels: set[str] = set()
    is_stroke: Counter[bool] = Counter()
    for parts in listing.with_suffix(".json"):
        try:
            content = listing.json(parts)
            if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
                continue
            with blaming_input(f"{shown(parts)} is not in LabelMe's format", *FORMAT_ERRORS):
                labels.update(class_name(shape["label"], shown(parts)) for shape in content["shapes"])
                kinds = [shape.get("shape_type") for shape in content["shapes"]]
                is_clicked = bool(kinds) and _POINTS.issuperset(kinds)
                if CLASSES_KEY not in content and not is_clicked:  # predicted polygons would outnumber the strokes
                    is_stroke.update(kind in _STROKES for kind in kinds)
                written = str(content.get("imagePath") or "")
                # The photo beside the file comes first, since renaming both leaves `imagePath` out of date.
                found = by_stem.get(folded((*parts[:-1], stem(parts))), [])
                if len(found) != 1:
                    found = finder.find(written, find_split_name(parts[:-1]))
                if len(found) != 1 and content.get("imageData"):
                    found = [parts]
                    drawn.embedded[parts] = base64.b64decode(content["imageData"])
                size = (int(content.get("imageWidth") or 0), int(content.get("imageHeight") or 0))
            if len(found) != 1:
                raise UserError(f"{shown(parts)}: {not_found(written, found)}")
            if found[0] in drawn.photos:
                raise UserError(f"{shown(parts)} is a second label file for {shown(found[0])}")
            if content.get(GUESS_KEY) == guess_digest(content["shapes"], content.get("flags")):
                drawn.guesses.add(parts)
            if is_clicked:
                drawn.clicked.add(found[0])
            paint = partial(_paint, listing.path(parts), options.is_sparse or is_clicked)
            drawn.declare(found[0], content, shown(parts))
            drawn.add(found[0], parts, paint, size=size if all(size) else None)
        except UserError as error:
            drawn.bad_files.append(str(error))
    for photo in listing.without(drawn.photos).images:
        drawn.add(photo, photo, paint=None)

    has_only_clicks = bool(drawn.clicked) and not is_stroke and not drawn.declared
    if has_only_clicks:  # then a file without shapes marks nothing either
        drawn.options = replace(options, is_sparse=True)

    require_one_spelling(labels)
    lists = listing.named("labels.txt", "class_names.txt", "classes.txt")
    listed = read_class_names(listing.path(lists[0])) if lists else []
    source = drawn.source("LabelMe", [name for name in listed + sort_names(labels) if name != IGNORED_LABEL])
    drawn.values[IGNORED_LABEL] = drawn.ignored
    source.has_only_clicks = has_only_clicks
    source.has_mostly_strokes = is_stroke[True] > is_stroke[False] and len(labels) > 1
    return source
