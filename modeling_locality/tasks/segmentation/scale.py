"""The scale that a segmenter sees photos at."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.errors import UserError

logger = logging.getLogger(__name__)

# What `auto` keeps a typical photo within, in pixels: about 500 to 1,000 patches of 14.
MIN_AREA, MAX_AREA = 100_000, 200_000


@dataclass(kw_only=True, frozen=True)
class PhotoScale:
    """The working size.

    Attributes:
        input_size: The shorter side, or (height, width), that photos are resized to. By default they keep their size.
            `auto` chooses one from the training photos.
    """

    input_size: int | Sequence[int] | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.input_size, str) and self.input_size != "auto":
            raise UserError(f"`input_size` must be a number, (height, width) or auto; got {self.input_size!r}.")

    def for_photos(self, sizes: Counter[tuple[int, int]]) -> int | Sequence[int] | None:
        """Return the size, or None to keep each photo's own."""
        if not isinstance(self.input_size, str):
            return self.input_size
        by_area = sorted(sizes.elements(), key=math.prod)
        median = by_area[len(by_area) // 2]
        area = math.prod(median)
        if area >= MIN_AREA and math.prod(by_area[len(by_area) * 9 // 10]) <= MAX_AREA:
            return None
        side = round(min(median) * math.sqrt(min(max(area, MIN_AREA), MAX_AREA) / area))
        logger.info(f"A typical photo is {median[0]}x{median[1]}. The model sees them at a shorter side of {side}.")
        return side
