"""The segmentation collator: one random view of each photo and its mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...core.errors import UserError
from ...core.validation import checked_size, require_between, require_range
from ...data.decoding.masks import MaskFormat
from ...data.decoding.photos import as_rgb_tensor
from ...models import LocalityImageProcessor
from ...models.losses import IGNORE
from ...trainer.collator import RowBatch, Scorer, TaskCollator
from ...transforms.crops import resize
from ...transforms.normalization import normalize
from ...transforms.policies import apply_operations, draw_operations
from ...transforms.randomness import RowRandom
from .scorer import SegmentationScorer


@dataclass(kw_only=True)
class SegmentationCollator(TaskCollator):
    """Turns rows of `{"image", "mask"}` into `pixel_values` and `labels`, with -100 where nothing is labelled.

    Args:
        image_processor: Sets the scale that the model sees photos at, and the mean and std.
        crop_size: The size to train on. A view smaller than this is padded with ignored pixels.
        rescale_range: The (low, high) factor on that scale.
        max_class_share: Crop again, up to ten times, while one class fills more than this.
        flip_prob: The chance of a horizontal flip.
        auto_augment: `"jitter"` for brightness, contrast and saturation within 0.4.
    """

    scores_one_by_one = True

    image_processor: LocalityImageProcessor
    crop_size: int | Sequence[int] | None = None
    rescale_range: Sequence[float] = (0.5, 2.0)
    max_class_share: float = 0.75
    flip_prob: float = 0.5
    auto_augment: str | None = "jitter"

    def __post_init__(self) -> None:
        self.processor = self.image_processor
        self._size = checked_size("crop_size", 512 if self.crop_size is None else self.crop_size)
        require_range("rescale_range", self.rescale_range, 16)
        require_between(self, 0, 1, "max_class_share", "flip_prob")
        if self.auto_augment not in (None, "jitter"):
            raise UserError(f"With masks, `auto_augment` must be jitter or none; got {self.auto_augment!r}.")

    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        random = RowRandom(rows)
        stages = draw_operations(self.auto_augment, random, self._size) if self.auto_augment else []
        pixel_values = torch.zeros(len(rows), 3, *self._size)
        labels = torch.full((len(rows), *self._size), IGNORE)
        for index, (row, rng) in enumerate(zip(rows, random.per_row(), strict=True)):
            image, mask = self._view(as_rgb_tensor(row["image"]), torch.as_tensor(row["mask"]), rng)
            apply_operations(image[None], [[stage[index]] for stage in stages])
            height, width = mask.shape
            pixel_values[index, :, :height, :width] = normalize(image, self.image_processor)
            labels[index, :height, :width] = mask
        return {"pixel_values": pixel_values, "labels": labels}

    def evaluation_batch(self, rows: RowBatch) -> RowBatch:
        """Return the rows as they are: each is scored at its mask's own size."""
        return list(rows)

    def scorer(self, model: PreTrainedModel) -> Scorer:
        stored = getattr(self.processor, "mask_options", None)
        ignored_class = MaskFormat(**stored).ignored_class if stored else None
        return SegmentationScorer(self.processor, model.config.num_labels, ignored_class)

    def _scaled_size(self, height: int, width: int, factor: float) -> tuple[int, int]:
        size = dict(self.image_processor.size) if self.image_processor.do_resize else {}
        if size.get("shortest_edge"):
            factor *= size["shortest_edge"] / min(height, width)
        elif size:
            height, width = size["height"], size["width"]
        return max(1, round(height * factor)), max(1, round(width * factor))

    def _view(self, image: Tensor, mask: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        size = self._scaled_size(
            mask.shape[0], mask.shape[1], rng.uniform(self.rescale_range[0], self.rescale_range[1])
        )
        # Plain `nearest` would shift the mask half a pixel against the photo.
        mask = F.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0]
        for _ in range(10):
            starts = [rng.integers(max(whole - part, 0) + 1) for whole, part in zip(size, self._size, strict=True)]
            box = [slice(start, start + part) for start, part in zip(starts, self._size, strict=True)]
            crop = mask[*box].long()
            counts = torch.bincount(crop[crop != IGNORE], minlength=1)
            if 0 < counts.max() <= self.max_class_share * counts.sum():
                break
        image = resize(image, size)[:, *box]
        return (image.flip(-1), crop.flip(-1)) if rng.random() < self.flip_prob else (image.clone(), crop)
