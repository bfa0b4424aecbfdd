"""The classification collator."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.errors import UserError
from ...core.validation import checked_size, require_between, require_choice, require_range
from ...metrics.scorer import Scorer
from ...models import LocalityImageProcessor
from ...transforms.collator import RowBatch, TaskCollator, row_image, with_pixel_values
from ...transforms.crops import resized_crops, shifted_crops
from ...transforms.mixing import cutmix, erase, mixup
from ...transforms.normalization import normalize
from ...transforms.policies import POLICIES, apply_operations, draw_operations
from ...transforms.processors import output_size
from ...transforms.randomness import RowRandom
from .scorer import ClassificationScorer


@dataclass
class CutMixCollator(TaskCollator):
    """Turns rows of `{"image": PIL image, "label": int}` into augmented `pixel_values` and soft `labels`.

    The steps are crop, flip, `auto_augment`, normalising, erasing, and then CutMix or Mixup with the previous image of
    the batch. A row's optional `sample_seed` fixes its randomness; otherwise torch's generator is used. Rows that
    already hold `pixel_values` are only stacked, which is how the stock Trainer evaluates without augmentation.

    Args:
        num_labels: The number of classes.
        image_processor: Gives the mean and std (ImageNet's without one) and the default `crop_size`.
        crop_size: The size to train on. Without it and a processor, the first image's size.
        crop_padding: How far a crop may shift, over reflected borders. By default an eighth of the crop.
        crop_scale: Take random resized crops with this (low, high) share of the area instead.
        flip_prob: The chance of a horizontal flip.
        auto_augment: AutoAugment's `"cifar10"` or `"imagenet"` policy, `"rand"` (2 operations at magnitude 9), or
            `"jitter"` (brightness, contrast and saturation within 0.4).
        cutmix_alpha: Lambda is drawn from Beta(alpha, alpha); 0 turns CutMix off.
        mixup_alpha: The same for Mixup. With both on, each mixed batch gets one of them.
        mix_prob: The share of batches that are mixed.
        erase_prob: The chance of filling a random box with noise.
        label_smoothing_factor: The share of each target that is spread evenly over the classes.
    """

    num_labels: int
    _: KW_ONLY
    image_processor: LocalityImageProcessor | None = None
    crop_size: int | Sequence[int] | None = None
    crop_padding: int | None = None
    crop_scale: Sequence[float] | None = None
    flip_prob: float = 0.5
    auto_augment: str | None = None
    cutmix_alpha: float = 1.0
    mixup_alpha: float = 0.0
    mix_prob: float = 1.0
    erase_prob: float = 0.0
    label_smoothing_factor: float = 0.0

    def __post_init__(self) -> None:
        require_between(self, 1, torch.inf, "num_labels")
        require_between(self, 0, torch.inf, "crop_padding", "cutmix_alpha", "mixup_alpha")
        require_between(self, 0, 1, "flip_prob", "mix_prob", "erase_prob", "label_smoothing_factor")
        require_range("crop_scale", self.crop_scale, 1)
        if self.auto_augment is not None:
            require_choice("auto_augment", self.auto_augment, POLICIES)
        crop_size = None if self.crop_size is None else checked_size("crop_size", self.crop_size)
        self.processor = self.image_processor or LocalityImageProcessor(size=crop_size, do_resize=bool(crop_size))
        self._size = crop_size or output_size(self.processor)

    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        if "pixel_values" in rows[0]:
            return self.evaluation_batch(rows)
        images = [row_image(row, self.processor) for row in rows]
        size = self._size or (images[0].shape[1], images[0].shape[2])
        random = RowRandom(rows)
        if self.crop_scale is None:
            padding = min(size) // 8 if self.crop_padding is None else self.crop_padding
            crops = shifted_crops(images, size, padding, self.flip_prob, random)
        else:
            crops = resized_crops(images, size, self.crop_scale, self.flip_prob, random)
        if self.auto_augment:
            apply_operations(crops, draw_operations(self.auto_augment, random, size))
        pixel_values = normalize(crops, self.processor)
        if self.erase_prob:
            erase(pixel_values, self.erase_prob, random)
        share = self._mix(pixel_values, random.shared())

        ids = self._labels(rows)
        smoothing = self.label_smoothing_factor
        targets = torch.full((len(rows), self.num_labels), smoothing / self.num_labels)
        for labels, weight in ((ids, 1 - share), (ids.roll(1), share)):
            targets[torch.arange(len(rows)), labels] += weight * (1 - smoothing)
        return {"pixel_values": pixel_values, "labels": targets}

    def evaluation_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        """The processor's `pixel_values` and the labels as they are, with nothing random."""
        if "pixel_values" in rows[0]:
            batch = {"pixel_values": torch.stack([torch.as_tensor(row["pixel_values"]) for row in rows])}
        else:
            batch = dict(self.processor([row_image(row, self.processor) for row in rows], return_tensors="pt"))
        key = "label" if "label" in rows[0] else "labels"
        if key in rows[0]:
            batch["labels"] = torch.stack([torch.as_tensor(row[key]) for row in rows])
        return batch

    def shrunk(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_pixel_values(row, self.processor)

    def scorer(self, model: PreTrainedModel) -> Scorer:
        return ClassificationScorer(self.processor)

    def scoring_batch(self, rows: RowBatch) -> Mapping[str, Any]:
        return {**self.evaluation_batch(rows), "names": [row.get("name") and str(row["name"]) for row in rows]}

    def _labels(self, rows: RowBatch) -> Tensor:
        key = "label" if "label" in rows[0] else "labels"
        if key not in rows[0]:
            raise UserError(f"A training row needs a `label`; got the keys {list(rows[0])}.")
        ids = [int(row[key]) for row in rows]
        outside = [label for label in ids if not 0 <= label < self.num_labels]
        if outside:
            raise UserError(f"The label {outside[0]} is outside the {self.num_labels} classes.")
        return torch.tensor(ids)

    def _mix(self, pixel_values: Tensor, rng: np.random.Generator) -> float:
        """Mix in place, and return the share of each image that came from the one before it."""
        if not (self.cutmix_alpha or self.mixup_alpha) or rng.random() >= self.mix_prob:
            return 0.0
        if self.mixup_alpha and (not self.cutmix_alpha or rng.random() < 0.5):
            return mixup(pixel_values, self.mixup_alpha, rng)
        return cutmix(pixel_values, self.cutmix_alpha, rng)
