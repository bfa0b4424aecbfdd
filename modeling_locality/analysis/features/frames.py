"""Resizes and batches whole photos without cropping, and remembers where their pixels lie on the patch grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from ...backbones.backbone import Backbone
from ...backbones.loading import Pretrained
from ...core.errors import UserError
from ...core.options import Options, Size
from ...core.progress import batched, progress
from ...data.inputs import Images
from ...data.rows import Row
from ...models import as_pair
from ...transforms.crops import resize
from ...transforms.processors import as_photo, output_size, scaling_processor

MAX_WHOLE_PATCHES = 4608  # This holds a 512 x 2048 photo at patch 16, or a 512 x 1700 one at patch 14.
SHOWN_SIDE = 448  # This is the longer side of the copy that is kept for drawing.


class WholePhotos:
    """Resizes to `input_size` (by default the photo's own), rounded to whole patches and capped in their number."""

    def __init__(self, pretrained: Pretrained, backbone: Backbone, input_size: int | Sequence[int] | None) -> None:
        fixed = backbone.fixed_size
        if fixed and (input_size is None or as_pair(input_size) in (fixed, backbone.covered_size(fixed))):
            input_size = backbone.covered_size(fixed)
        self.processor = scaling_processor(input_size, pretrained.processor)
        self.stride = backbone.last_stride
        # Swin's cost is linear in the patches, so its first stage may have 16 times as many. Each later one has 1/4.
        self.max_patches = MAX_WHOLE_PATCHES * (16 if backbone.is_windowed else 1) // 4 ** (backbone.stages - 1)

    def __call__(self, image: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Return `pixel_values` with a batch of one for a uint8 image. `shape` sizes it as a photo of that shape."""
        shape = shape or image.shape[1:]
        size = dict(self.processor.size) if self.processor.do_resize else {}
        scale = size.get("shortest_edge", min(shape)) / min(shape)
        rows = size.get("height", shape[0] * scale) / self.stride[0]
        columns = size.get("width", shape[1] * scale) / self.stride[1]
        shrink = min(1.0, (self.max_patches / (rows * columns)) ** 0.5)
        rows = min(max(1, round(rows * shrink)), self.max_patches)
        columns = min(max(1, round(columns * shrink)), self.max_patches)
        size = {"height": rows * self.stride[0], "width": columns * self.stride[1]}
        return self.processor(image, do_resize=True, size=size, return_tensors="pt").pixel_values


@dataclass(kw_only=True, frozen=True)
class FeatureOptions(Options):
    """How `extract_features` and `attention_maps` run the model.

    Attributes:
        input_size: The shorter side, or height and width, to run at. By default the model's own shorter side.
        batch_size: Images per forward pass.
        max_images: Use a fixed random subset of this size.
        device: By default the accelerator, if there is one.
        bf16: Run under bfloat16 autocast.
    """

    input_size: Size | None = None
    batch_size: PositiveInt = 8
    max_images: PositiveInt | None = None
    device: str | None = None
    bf16: bool = False


class Frame(NamedTuple):
    """One input image, with what is needed to draw maps over it."""

    name: str
    size: tuple[int, int]  # (height, width)
    photo: np.ndarray  # a (height, width, 3) uint8 copy, at most 448 px long
    extent: tuple[float, float]  # the part of `size` that the patches cover; it is less only for ready `pixel_values`

    def patch_at(self, point: Sequence[float], grid: Sequence[int]) -> tuple[int, int]:
        """Return the (row, column) under an (x, y) in the image's own pixels."""
        height, width = self.size
        if np.shape(point) != (2,) or not (0 <= point[0] < width and 0 <= point[1] < height):
            raise UserError(f"A point must be (x, y) within {self.name}, which is {width}x{height}; got {point}.")
        row = int(point[1] * grid[0] / self.extent[0])
        column = int(point[0] * grid[1] / self.extent[1])
        return min(row, grid[0] - 1), min(column, grid[1] - 1)


@dataclass
class PhotoBatcher:
    """Turns images into batches of `pixel_values`, with each image's frame."""

    pretrained: Pretrained
    backbone: Backbone
    options: FeatureOptions

    @cached_property
    def _photos(self) -> WholePhotos:
        size = self.options.input_size or self.backbone.fixed_size
        if size is None:
            size = min(output_size(self.pretrained.batch_processor()()) or (224,))
        return WholePhotos(self.pretrained, self.backbone, size)

    def _prepare(self, row: Row, shape: Sequence[int] | None) -> tuple[Tensor, Frame]:
        if "image" in row:
            image = shown = row["image"]
            size = tuple(image.shape[1:])
            scale = SHOWN_SIDE / max(size)
            if scale < 1:
                shown = resize(image, [max(1, round(side * scale)) for side in size])
            return self._photos(image, shape)[0], Frame(row["name"], size, shown.permute(1, 2, 0).numpy().copy(), size)
        pixels = row["pixel_values"]
        self.backbone.require_fit(pixels[None])
        size = tuple(pixels.shape[1:])
        extent = self.backbone.covered_size(size)
        if self.backbone.is_windowed and extent != size:
            step = self.backbone.last_stride[0]
            raise UserError(f"For Swin's maps to line up, `pixel_values` need sides that {step} divides; got {size}.")
        return pixels, Frame(row["name"], size, as_photo(pixels, self.pretrained.stored_processor), extent)

    def batches(self, images: Images, one_grid: bool) -> Iterator[tuple[Tensor, list[Frame]]]:
        """Yield the batches. With `one_grid`, every photo is stretched to the median shape of the first five."""
        rows = iter(progress(images, "Running the model", images.count))
        first = list(islice(rows, 5 if one_grid else 1))
        if not first:
            raise UserError("There are no images.")
        shapes = [row["image"].shape[1:] for row in first if "image" in row]
        shapes.sort(key=lambda shape: shape[0] / shape[1])
        shape = shapes[len(shapes) // 2] if one_grid and shapes else None
        prepared = (self._prepare(row, shape) for row in chain(first, rows))
        for index, (_, same_size) in enumerate(groupby(prepared, lambda item: item[0].shape)):
            if index and one_grid:
                raise UserError("All `pixel_values` must have one size.")
            for batch in batched(same_size, self.options.batch_size):
                yield torch.stack([pixels for pixels, _ in batch]), [frame for _, frame in batch]
