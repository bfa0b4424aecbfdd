"""Chooses the size at which the model sees photos, from their own size and from how thin their classes are."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import UserError
from ...data.rows import Row
from ...models import IGNORE

logger = logging.getLogger(__name__)

# `input_size: auto` keeps a typical photo between these numbers of pixels: about 500 to 1,000 patches of 14 px.
MIN_AREA = 100_000
MAX_AREA = 200_000
THIN_WIDTH = 5  # classes that would be narrower than this many pixels are thin, and are enlarged to it
MAX_THIN_AREA = 400_000
_VANISHING_WIDTH = 2
_BACKGROUND_SHARE = 2 / 3


def class_width(rows: Iterable[Row], num_labels: int) -> float:
    """Return how wide the classes are, as a share of the root of a photo's area.

    A class's width is twice its area over the length of its border with other classes. This returns the lower median
    over all but the largest class. It is infinite for clicks, which have no such border, and for a scene that no class
    fills like a background, whatever poles and wires it has.
    """
    areas = np.zeros(num_labels)
    borders = np.zeros(num_labels)
    for row in rows:
        mask = np.asarray(row["mask"])
        areas += np.bincount(mask[mask != IGNORE], minlength=num_labels) / mask.size
        for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            is_border = (first != second) & (first != IGNORE) & (second != IGNORE)
            sides = np.concatenate([first[is_border], second[is_border]])
            borders += np.bincount(sides, minlength=num_labels) / math.sqrt(mask.size)
    if areas.max() < _BACKGROUND_SHARE * areas.sum():
        return math.inf
    areas[areas.argmax()] = 0
    widths = [2 * area / border if border else math.inf for area, border in zip(areas, borders, strict=True) if area]
    return statistics.median_low(widths or [math.inf])


def is_thin(width: float, sizes: Counter[tuple[int, int]]) -> bool:
    """Say whether classes of this `class_width` are thin at the size that `auto` would give other photos."""
    return width * math.sqrt(_usual_area(sizes)) < THIN_WIDTH


def _size_at(sizes: Counter[tuple[int, int]], quantile: float) -> tuple[int, int]:
    return sorted(sizes.elements(), key=math.prod)[int(sizes.total() * quantile)]


def _usual_area(sizes: Counter[tuple[int, int]]) -> int:
    return min(max(math.prod(_size_at(sizes, 0.5)), MIN_AREA), MAX_AREA)


@dataclass(kw_only=True, frozen=True)
class PhotoScale:
    """The size at which the model sees photos.

    Attributes:
        input_size: The shorter side, or (height, width), that photos are resized to. By default they keep their size.
            `auto` chooses one from the training photos, and a larger one if their classes are thin.
    """

    input_size: int | Sequence[int] | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.input_size, str) and self.input_size != "auto":
            raise UserError(f"`input_size` must be a number, (height, width) or auto; got {self.input_size!r}.")

    def for_photos(self, sizes: Counter[tuple[int, int]], width: float = math.inf) -> int | Sequence[int] | None:
        """Return the size for photos with these sizes and this `class_width`, or None to keep each photo's own."""
        if not isinstance(self.input_size, str):
            return self.input_size
        median = _size_at(sizes, 0.5)
        area: float = _usual_area(sizes)
        if is_thin(width, sizes):
            area = min((THIN_WIDTH / width) ** 2, MAX_THIN_AREA)
        elif math.prod(median) >= MIN_AREA and math.prod(_size_at(sizes, 0.9)) <= MAX_AREA:
            return None
        side = round(min(median) * math.sqrt(area / math.prod(median)))
        logger.info(f"A typical photo is {median[0]}x{median[1]}. The model sees them at a shorter side of {side}.")
        seen_width = width * math.sqrt(area)
        if seen_width < _VANISHING_WIDTH and side < min(median):
            logger.warning(
                f"At that size, the classes are only {seen_width:.1f} pixels wide. A larger `--input_size` finds them "
                "better, and takes longer."
            )
        return side
