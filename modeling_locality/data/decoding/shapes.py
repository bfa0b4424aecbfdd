"""Drawing outlines and run-length masks with pycocotools, so that each covers the pixels that COCO's tools give it."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from ...core.errors import UserError, blaming_input
from ...core.storage import Json
from ...models.image_files import MAX_PIXELS

MAX_POINTS = 100_000  # of one outline
MAX_OUTLINE_PIXELS = 2_000_000  # its length, which the rasteriser's memory follows
MAX_SHAPES = 10_000  # of one photo
# pycocotools trusts its input. Each count ends in a character without the continuation bit.
_COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])+")

warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy keyword", module="pycocotools")


class Shape(NamedTuple):
    """A run-length mask, and where its top left corner lies in the photo."""

    runs: Json
    top: int = 0
    left: int = 0


def blank_mask(size: tuple[int, int], largest_value: int) -> np.ndarray:
    """Return the background for a (width, height), in a type that holds `largest_value`."""
    width, height = size
    if min(size) < 1 or width * height > MAX_PIXELS:
        raise UserError(f"its size is {width}x{height}, and the limit is {MAX_PIXELS} pixels")
    return np.zeros((height, width), np.uint8 if largest_value <= 255 else np.int32)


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


def polygon_shape(outlines: Sequence[Any], size: tuple[int, int]) -> Shape | None:
    """Rasterise one object's outlines within their box. Return None if they cover nothing of the photo."""
    polygons = [points for points in map(checked_points, outlines) if len(points) >= 3]
    if not polygons:
        return None
    # pycocotools snaps to fifths of a pixel. Doing so first keeps the shift below from tipping a tie.
    polygons = [np.trunc(5 * points + 0.5) / 5 if points.min() >= 0 else points for points in polygons]
    corners = np.concatenate(polygons)
    start = np.clip(np.floor(corners.min(0)) - 1, 0, size).astype(int)
    width, height = (np.clip(np.ceil(corners.max(0)) + 1, 0, size).astype(int) - start).tolist()
    if not width or not height:
        return None
    parts = coco_masks.frPyObjects([(points - start).ravel().tolist() for points in polygons], height, width)
    return Shape(coco_masks.merge(parts), int(start[1]), int(start[0]))


def run_length_shape(encoded: Json, size: tuple[int, int]) -> Shape:
    """Read COCO's run-length form, with its counts as a list or compressed into text."""
    width, height = size
    counts = encoded.get("counts")
    if encoded.get("size") != [height, width]:
        raise UserError(f"a run-length mask is of size {encoded.get('size')}, not {[height, width]}")
    if isinstance(counts, list) and all(isinstance(count, int) and count >= 0 for count in counts):
        runs = coco_masks.frPyObjects(encoded, height, width) if sum(counts) == width * height else None
    else:
        runs = encoded if isinstance(counts, str) and _COMPRESSED_COUNTS.fullmatch(counts) else None
    if runs is None or not _fills_exactly(runs, width * height):
        raise UserError("a run-length mask does not add up to the photo's size")
    return Shape(runs)


def _fills_exactly(runs: Json, pixels: int) -> bool:
    """Sum compressed counts. Each is base 32 from its lowest digit, and after the third a change from two before."""
    if isinstance(runs["counts"], bytes):  # pycocotools' own
        return True
    counts: list[int] = []
    for digits in re.findall(r"[P-o]*[0-O]", runs["counts"]):
        count = sum(((ord(digit) - 48) & 31) << 5 * place for place, digit in enumerate(digits))
        if (ord(digits[-1]) - 48) & 16:
            count -= 32 ** len(digits)
        counts.append(count + (counts[-2] if len(counts) > 2 else 0))
    return min(counts) >= 0 and sum(counts) == pixels


def require_few_shapes(count: int) -> None:
    if count > MAX_SHAPES:
        raise UserError(f"it has {count} shapes, and the limit is {MAX_SHAPES}")


def paint_smaller_on_top(mask: np.ndarray, shapes: Sequence[tuple[int, Shape | None]]) -> np.ndarray:
    """Paint (class id, shape) pairs into `mask`. Where they overlap the smaller wins, and of equals the later."""
    drawn = [(value, shape) for value, shape in shapes if shape is not None]
    for value, shape in sorted(drawn, key=lambda pair: -int(coco_masks.area(pair[1].runs))):
        inside = coco_masks.decode(shape.runs).astype(bool)
        mask[shape.top : shape.top + inside.shape[0], shape.left : shape.left + inside.shape[1]][inside] = value
    return mask


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put the file's name before a fault in its shapes."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
