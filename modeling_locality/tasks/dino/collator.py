"""DINO's multi-crop views (arXiv 2104.14294)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.validation import checked_size, require_between, require_range
from ...metrics.scorer import Scorer
from ...models import LocalityImageProcessor
from ...transforms.collator import RowBatch, TaskCollator, row_image, with_pixel_values
from ...transforms.crops import Size, resized_crops
from ...transforms.normalization import normalize
from ...transforms.policies import Stage, apply_operations, draw_jitter
from ...transforms.randomness import RowRandom
from .scorer import KnnScorer

_JITTER = {"Brightness": 0.4, "Contrast": 0.4, "Color": 0.2, "Hue": 0.1}
_BLUR_RADII = np.linspace(0.1, 2.0, 8)  # in pixels, for global views of 224


@dataclass(kw_only=True)
class MultiCropCollator(TaskCollator):
    """Turns rows of `{"image"}` into (views, batch, 3, height, width) `global_views` and `local_views`.

    Args:
        crop_size: The size of the two global views.
        local_crop_size: The size of the local views.
        num_local_crops: How many there are.
        global_crop_scale: The (low, high) share of the image that a global view covers.
        local_crop_scale: The same for a local view.
        flip_prob: The chance of a horizontal flip.
    """

    image_processor: LocalityImageProcessor
    crop_size: int | Sequence[int] | None = None
    local_crop_size: int | Sequence[int] = 96
    num_local_crops: int = 8
    global_crop_scale: Sequence[float] = (0.4, 1.0)
    local_crop_scale: Sequence[float] = (0.05, 0.4)
    flip_prob: float = 0.5

    def __post_init__(self) -> None:
        self.processor = self.image_processor
        self._size = checked_size("crop_size", self.crop_size or 224)
        self._local_size = checked_size("local_crop_size", self.local_crop_size)
        require_range("global_crop_scale", self.global_crop_scale, 1)
        require_range("local_crop_scale", self.local_crop_scale, 1)
        require_between(self, 0, 1, "flip_prob")
        require_between(self, 0, torch.inf, "num_local_crops")

    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        images, random = [row_image(row, self.processor) for row in rows], RowRandom(rows)
        # Each view's chances of blur and of solarising.
        batch = {"global_views": self._views(images, random, self._size, self.global_crop_scale, [(1, 0), (0.1, 0.2)])}
        if self.num_local_crops:
            chances = [(0.5, 0.0)] * self.num_local_crops
            batch["local_views"] = self._views(images, random, self._local_size, self.local_crop_scale, chances)
        return batch

    def evaluation_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        batch = {"pixel_values": torch.stack([self.shrunk(row)["pixel_values"] for row in rows])}
        return batch | ({"labels": torch.tensor([row["label"] for row in rows])} if "label" in rows[0] else {})

    def shrunk(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_pixel_values(row, self.processor)

    def scorer(self, model: PreTrainedModel) -> Scorer:
        return KnnScorer()

    def _views(
        self,
        images: list[Tensor],
        random: RowRandom,
        size: Size,
        scale: Sequence[float],
        chances: Sequence[Sequence[float]],
    ) -> Tensor:
        views = torch.cat([resized_crops(images, size, scale, self.flip_prob, random) for _ in chances])
        drawn = [self._draw(random, *view) for view in chances]
        apply_operations(views, [[each for view in stage for each in view] for stage in zip(*drawn, strict=True)])
        return normalize(views, self.image_processor).unflatten(0, (len(chances), -1))

    def _draw(self, random: RowRandom, blur: float, solarize: float) -> list[Stage]:
        def sometimes(chance: float, *stages: Stage) -> list[Stage]:
            chosen = random.uniform() < chance
            return [[each if keep else None for each, keep in zip(stage, chosen, strict=True)] for stage in stages]

        radii = (_BLUR_RADII[random.integers(len(_BLUR_RADII))] * min(self._size) / 224).tolist()
        return [
            *sometimes(0.8, *draw_jitter(random, _JITTER)),
            *sometimes(0.2, [("Color", -1.0)] * len(radii)),  # grey
            *sometimes(blur, [("Blur", radius) for radius in radii]),
            *sometimes(solarize, [("Solarize", 0.5)] * len(radii)),
        ]
