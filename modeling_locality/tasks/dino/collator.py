"""DINO's multi-crop views (arXiv 2104.14294)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from ...core.options import AreaRange, Options, Share, checked_size
from ...models import LocalityImageProcessor
from ...transforms.collator import RowBatch, TaskCollator, row_image
from ...transforms.crops import Size, resized_crops
from ...transforms.policies import Stage, apply_operations, draw_jitter
from ...transforms.processors import normalize
from ...transforms.randomness import RowRandom

_JITTER = {"Brightness": 0.4, "Contrast": 0.4, "Color": 0.2, "Hue": 0.1}
_BLUR_RADII = np.linspace(0.1, 2.0, 8)  # in pixels, for global views of 224


class _Chances(NamedTuple):
    blur: float
    solarize: float


_GLOBAL_VIEWS = (_Chances(blur=1.0, solarize=0.0), _Chances(blur=0.1, solarize=0.2))
_LOCAL_VIEW = _Chances(blur=0.5, solarize=0.0)


@dataclass(kw_only=True)
class MultiCropCollator(TaskCollator, Options):
    """Turns rows of `{"image"}` into (views, batch, 3, height, width) `global_views` and `local_views`.

    Args:
        crop_size: The size of the two global views.
        local_crop_size: The size of the local views.
        num_local_crops: The number of local views.
        global_crop_scale: The (low, high) share of the image that a global view covers.
        local_crop_scale: The same for a local view.
        flip_prob: The chance of a horizontal flip.
    """

    image_processor: LocalityImageProcessor
    crop_size: int | Sequence[int] | None = None
    local_crop_size: int | Sequence[int] = 96
    num_local_crops: NonNegativeInt = 8
    global_crop_scale: AreaRange = (0.4, 1.0)
    local_crop_scale: AreaRange = (0.05, 0.4)
    flip_prob: Share = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.processor = self.image_processor
        self._size = checked_size("crop_size", self.crop_size or 224)
        self._local_size = checked_size("local_crop_size", self.local_crop_size)

    def training_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        images = [row_image(row, self.processor) for row in rows]
        random = RowRandom(rows)
        batch = {"global_views": self._views(images, random, self._size, self.global_crop_scale, _GLOBAL_VIEWS)}
        if self.num_local_crops:
            local_views = [_LOCAL_VIEW] * self.num_local_crops
            batch["local_views"] = self._views(images, random, self._local_size, self.local_crop_scale, local_views)
        return batch

    def _views(
        self, images: list[Tensor], random: RowRandom, size: Size, scale: Sequence[float], views: Sequence[_Chances]
    ) -> Tensor:
        crops = torch.stack([resized_crops(images, size, scale, self.flip_prob, random) for _ in views])
        drawn = [self._draw_operations(random, chances) for chances in views]
        # All views go through each stage together, so that those with the same operation share a call.
        stages = [list(chain(*stage)) for stage in zip(*drawn, strict=True)]
        apply_operations(crops.flatten(0, 1), stages)
        return normalize(crops, self.processor)

    def _draw_operations(self, random: RowRandom, chances: _Chances) -> list[Stage]:
        """Draw one view's colour jitter, greyscale, blur and solarisation for each image."""
        radii = (_BLUR_RADII[random.integers(len(_BLUR_RADII))] * min(self._size) / 224).tolist()
        stages = _sometimes(random, 0.8, draw_jitter(random, _JITTER))
        stages += _sometimes(random, 0.2, [[("Color", -1.0)] * len(radii)])  # no colour left
        stages += _sometimes(random, chances.blur, [[("Blur", radius) for radius in radii]])
        stages += _sometimes(random, chances.solarize, [[("Solarize", 0.5)] * len(radii)])
        return stages


def _sometimes(random: RowRandom, chance: float, stages: list[Stage]) -> list[Stage]:
    """Keep these operations for a random share of the images, and drop them for the others."""
    for index in np.flatnonzero(random.uniform() >= chance):
        for stage in stages:
            stage[index] = None
    return stages
