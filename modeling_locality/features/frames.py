"""Feeding whole photos to a model, so that every map covers its photo exactly. Nothing is cropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.loading import Pretrained
from ..core.errors import UserError
from ..core.progress import batched, progress
from ..core.validation import checked_size, require_between
from ..data.inputs import Images
from ..data.rows import Row
from ..transforms.crops import resize
from ..transforms.processors import as_photo, output_size
from .whole_photos import WholePhotos

SHOWN_SIDE = 448  # of the copy that is kept for drawing


@dataclass(kw_only=True, frozen=True)
class FeatureOptions:
    """How photos meet the model.

    Attributes:
        input_size: The shorter side, or height and width, to run at. By default the model's own shorter side.
        batch_size: Images per forward pass.
        max_images: Use a fixed random subset of this size.
        device: By default the accelerator, if there is one.
        bf16: Run under bfloat16 autocast.
    """

    input_size: int | Sequence[int] | None = None
    batch_size: int = 8
    max_images: int | None = None
    device: str | None = None
    bf16: bool = False

    def __post_init__(self) -> None:
        require_between(self, 1, torch.inf, "batch_size", "max_images")
        if self.input_size is not None:
            checked_size("input_size", self.input_size)


class Frame(NamedTuple):
    """One image as it was given.

    Attributes:
        size: Its (height, width).
        photo: A (height, width, 3) uint8 copy, at most 448 px long.
        extent: The (height, width), in its own pixels, that the patches cover. Only ready `pixel_values` can have
            another than `size`.
    """

    name: str
    size: tuple[int, int]
    photo: np.ndarray
    extent: tuple[float, float]

    def patch_at(self, point: Sequence[float], grid: Sequence[int]) -> tuple[int, int]:
        """Return the (row, column) under an (x, y) in the image's own pixels."""
        height, width = self.size
        if np.shape(point) != (2,) or not (0 <= point[0] < width and 0 <= point[1] < height):
            raise UserError(f"A point must be (x, y) within {self.name}, which is {width}x{height}; got {point}.")
        row, column = (int(at * cells / side) for at, cells, side in zip(point[::-1], grid, self.extent, strict=True))
        return min(row, grid[0] - 1), min(column, grid[1] - 1)


class PhotoBatcher:
    """Turns rows into batches of `pixel_values`, with each image's frame."""

    def __init__(self, pretrained: Pretrained, backbone: Backbone, options: FeatureOptions) -> None:
        self.pretrained, self.backbone, self.options = pretrained, backbone, options

    @cached_property
    def _whole(self) -> WholePhotos:
        size = self.options.input_size or self.backbone.fixed_size
        if size is None:
            size = min(output_size(self.pretrained.batch_processor()()) or (224,))
        return WholePhotos(self.pretrained, self.backbone, size)

    def _framed(self, row: Row, shape: Sequence[int] | None) -> tuple[Tensor, Frame]:
        if "image" in row:
            image, size = row["image"], tuple(row["image"].shape[1:])
            scale = SHOWN_SIDE / max(size)
            small = resize(image, [max(1, round(side * scale)) for side in size]) if scale < 1 else image
            return self._whole(image, shape)[0], Frame(row["name"], size, small.permute(1, 2, 0).numpy().copy(), size)
        pixels = row["pixel_values"]
        self.backbone.require_fit(pixels[None])
        size, steps = tuple(pixels.shape[1:]), self.backbone.last_stride
        extent = tuple((np.floor_divide(size, steps) * steps).tolist())
        if self.backbone.is_windowed and extent != size:
            raise UserError(
                f"For Swin's maps to line up, `pixel_values` need sides that {steps[0]} divides; got {size}."
            )
        return pixels, Frame(row["name"], size, as_photo(pixels, self.pretrained.stored_processor), extent)

    def batches(self, images: Images, one_grid: bool) -> Iterator[tuple[Tensor, list[Frame]]]:
        """Each photo keeps its shape. With `one_grid` all take the median shape of the first few, stretched to it."""
        rows, shape = iter(progress(images, "Running the model", images.count)), None
        if one_grid:
            first = list(islice(rows, 5))
            shapes = sorted((row["image"].shape[1:] for row in first if "image" in row), key=lambda s: s[0] / s[1])
            rows, shape = chain(first, rows), shapes[len(shapes) // 2] if shapes else None
        groups = groupby((self._framed(row, shape) for row in rows), lambda framed: framed[0].shape)
        index = -1
        for index, (_, group) in enumerate(groups):
            if index and one_grid:
                raise UserError("All `pixel_values` must have one size.")
            for batch in batched(group, self.options.batch_size):
                yield torch.stack([pixels for pixels, _ in batch]), [frame for _, frame in batch]
        if index < 0:
            raise UserError("There are no images.")


Framer = PhotoBatcher  # MOVED
