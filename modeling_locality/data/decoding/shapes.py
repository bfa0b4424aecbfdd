"""Draws outlines and run-length masks with pycocotools, so that each covers the pixels that COCO's tools give it."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from ...core.errors import UserError, blaming_input
from ...transforms.image_files import MAX_PIXELS

MAX_POINTS = 100_000  # in one outline
MAX_OUTLINE_PIXELS = 2_000_000  # the rasteriser's memory grows with an outline's length
MAX_SHAPES = 10_000  # in one photo
# pycocotools does not validate compressed counts. Each must end in a character without the continuation bit.
_COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])+")
Size = tuple[int, int]  # (width, height)

warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy keyword", module="pycocotools")


class Shape(NamedTuple):
    """A run-length mask, and where its top left corner lies in the photo."""

    runs: dict[str, Any]
    top: int = 0
    left: int = 0


class Canvas:
    """A mask that is being drawn. `values` has the value of each class, and any other label is the background."""

    def __init__(self, size: Size, values: Mapping[str, int], unmarked: int = 0) -> None:
        width, height = size
        if min(size) < 1 or width * height > MAX_PIXELS:
            raise UserError(f"its size is {width}x{height}, and the limit is {MAX_PIXELS} pixels")
        self.size = size
        self.values = values
        self.mask = np.full((height, width), unmarked, np.uint8 if max(unmarked, *values.values()) <= 255 else np.int32)

    def paint(self, shapes: Iterable[tuple[str, Shape | None]]) -> None:
        """Paint (label, shape) pairs. The smaller shape wins an overlap, and on a tie the later one."""
        drawn = [(label, shape) for label, shape in shapes if shape is not None]
        for label, (runs, top, left) in sorted(drawn, key=lambda pair: -int(coco_masks.area(pair[1].runs))):
            inside = coco_masks.decode(runs).astype(bool)
            self.mask[top : top + inside.shape[0], left : left + inside.shape[1]][inside] = self.values.get(label, 0)


def pixel_shape(inside: np.ndarray) -> Shape:
    return Shape(coco_masks.encode(np.asfortranarray(inside, np.uint8)))


def checked_points(numbers: Any) -> np.ndarray:
    """Return (points, 2) coordinates from pairs or from a flat list."""
    with blaming_input("an outline is not a list of x and y", TypeError, ValueError, OverflowError):
        points = np.asarray(numbers, dtype=np.float64).reshape(-1, 2)
    if len(points) > MAX_POINTS:
        raise UserError(f"an outline has {len(points)} points, and the limit is {MAX_POINTS}")
    if not np.isfinite(points).all():
        raise UserError("an outline has a coordinate that is not a number")
    closed = np.concatenate([np.zeros((1, 2)), points, points[:1]])
    if np.abs(np.diff(closed, axis=0)).max(1, initial=0).sum() > MAX_OUTLINE_PIXELS:
        raise UserError(f"an outline is longer than the limit of {MAX_OUTLINE_PIXELS} pixels")
    return points


def polygon_shape(outlines: Sequence[Any], size: Size) -> Shape | None:
    """Rasterise one object's outlines within their box. Return None if they cover nothing of the photo."""
    polygons = []
    for points in map(checked_points, outlines):
        if len(points) >= 3:
            # pycocotools rounds to fifths of a pixel. We do so first, so that the shift below cannot change a rounding.
            polygons.append(np.trunc(5 * points + 0.5) / 5 if points.min() >= 0 else points)
    if not polygons:
        return None
    corners = np.concatenate(polygons)
    start = np.clip(np.floor(corners.min(0)) - 1, 0, size).astype(int)
    width, height = (np.clip(np.ceil(corners.max(0)) + 1, 0, size).astype(int) - start).tolist()
    if not width or not height:
        return None
    parts = coco_masks.frPyObjects([(points - start).ravel().tolist() for points in polygons], height, width)
    return Shape(coco_masks.merge(parts), int(start[1]), int(start[0]))


def run_length_shape(encoded: dict[str, Any], size: Size) -> Shape:
    """Read COCO's run-length form, with its counts as a list or compressed into text."""
    width, height = size
    lengths = encoded.get("counts")
    if encoded.get("size") != [height, width]:
        raise UserError(f"a run-length mask is of size {encoded.get('size')}, not {[height, width]}")
    if not isinstance(lengths, list) or not all(isinstance(length, int) for length in lengths):
        lengths = _decompress(lengths)
    if sum(lengths) != width * height or min(lengths) < 0:
        raise UserError("a run-length mask does not add up to the photo's size")
    return Shape(coco_masks.frPyObjects({"size": [height, width], "counts": lengths}, height, width))


def _decompress(text: object) -> list[int]:
    """Return the run lengths in COCO's compressed text, or none if the text is not valid.

    Each is a signed base-32 number, lowest digit first. From the fourth on, it is relative to the run two before it.
    """
    if not isinstance(text, str) or not _COMPRESSED_COUNTS.fullmatch(text):
        return []
    lengths: list[int] = []
    for digits in re.findall(r"[P-o]*[0-O]", text):
        length = sum(((ord(digit) - 48) & 31) << 5 * place for place, digit in enumerate(digits))
        if (ord(digits[-1]) - 48) & 16:
            length -= 32 ** len(digits)
        if len(lengths) > 2:
            length += lengths[-2]
        lengths.append(length)
    return lengths


def require_pixel_coordinates(coordinates: Iterable[Any]) -> None:
    """Refuse a photo's outlines if they all lie in its first pixel. Each item is a number or a list of numbers."""
    largest = 0.0
    for numbers in coordinates:
        largest = np.asarray(numbers, dtype=np.float64).max(initial=largest)
        if largest > 1.5:
            return
    if largest > 0:
        raise UserError("its coordinates run from 0 to 1, but must be pixels. Multiply them by the width and height")


def require_few_shapes(count: int) -> None:
    if count > MAX_SHAPES:
        raise UserError(f"it has {count} shapes, and the limit is {MAX_SHAPES}")


@contextmanager
def errors_in(name: str) -> Iterator[None]:
    """Prefix the message of any `UserError` with the name of the file that is being read."""
    try:
        yield
    except UserError as error:
        separator = "," if str(error).startswith("line ") else ":"
        raise UserError(f"{name}{separator} {error}") from error
