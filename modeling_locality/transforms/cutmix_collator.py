"""`CutMixCollator`: augmentation, CutMix and label smoothing for classification."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F
from transformers import BaseImageProcessor

from ..core.errors import UserError
from ..core.options import AreaRange, Options, Share, checked_size
from ..models import LocalityImageProcessor
from .collator import RowBatch, TaskCollator, row_image, stack_column, stack_labels, weigh_for_step
from .crops import resized_crops, shifted_crops
from .cutmix import cutmix, erase, mixup
from .policies import Policy, apply_operations, draw_operations
from .processors import normalize, output_size
from .randomness import RowRandom

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger(__name__)


@dataclass
class CutMixCollator(TaskCollator, Options):
    """Turns rows of `{"image": PIL image, "label": int}` into augmented `pixel_values` and soft `labels`.

    It crops, flips, applies `auto_augment`, normalises and erases. It then mixes each image with the previous one in
    the batch, by CutMix or Mixup. Training rows that already hold `pixel_values` are only erased and mixed.

    With the stock Trainer, call `collator.attach(trainer)`, so that training is mixed and evaluation is not.
    `LocalityTrainer` needs no such call. Called directly, the collator takes rows with an `image` for training, and
    rows with `pixel_values` for evaluation.

    A row's optional `sample_seed` fixes its random numbers. Without one they come from torch's generator.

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

    num_labels: PositiveInt
    _: KW_ONLY
    image_processor: BaseImageProcessor | None = None
    crop_size: int | Sequence[int] | None = None
    crop_padding: NonNegativeInt | None = None
    crop_scale: AreaRange | None = None
    flip_prob: Share = 0.5
    auto_augment: Policy | None = None
    cutmix_alpha: NonNegativeFloat = 1.0
    mixup_alpha: NonNegativeFloat = 0.0
    mix_prob: Share = 1.0
    erase_prob: Share = 0.0
    label_smoothing_factor: Share = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        crop_size = None if self.crop_size is None else checked_size("crop_size", self.crop_size)
        self.processor = self.image_processor or LocalityImageProcessor(size=crop_size, do_resize=bool(crop_size))
        self._size = crop_size or output_size(self.processor)
        # In shared memory, so that data loader workers and the main process all see them change.
        self._has_mixed, self._has_warned = torch.zeros(2, dtype=torch.bool).share_memory_()

    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        if "pixel_values" in rows[0] and "is_training" not in rows[0]:
            self._warn_if_nothing_is_mixed()
            return self.evaluation_batch(rows)
        self._has_mixed.fill_(True)
        random = RowRandom(rows)
        pixel_values = stack_column(rows, "pixel_values") if "pixel_values" in rows[0] else self._augment(rows, random)
        if self.erase_prob:
            erase(pixel_values, self.erase_prob, random)
        share = self._mix(pixel_values, random.shared())

        # Each image keeps 1 - share of its own label, and takes the rest from the image before it.
        labels = self._label_vectors(rows)
        smoothing = self.label_smoothing_factor
        targets = torch.full_like(labels, smoothing / self.num_labels)
        targets += labels * ((1 - share) * (1 - smoothing))
        targets += labels.roll(1, 0) * (share * (1 - smoothing))
        return {"pixel_values": pixel_values, "labels": targets}

    def _augment(self, rows: RowBatch, random: RowRandom) -> Tensor:
        images = [row_image(row, self.processor) for row in rows]
        size = self._size or (images[0].shape[1], images[0].shape[2])
        if self.crop_scale is None:
            padding = min(size) // 8 if self.crop_padding is None else self.crop_padding
            crops = shifted_crops(images, size, padding, self.flip_prob, random)
        else:
            crops = resized_crops(images, size, self.crop_scale, self.flip_prob, random)
        if self.auto_augment:
            apply_operations(crops, draw_operations(self.auto_augment, random, size))
        return normalize(crops, self.processor)

    def _mix(self, pixel_values: Tensor, rng: np.random.Generator) -> float:
        """Mix in place, and return the share of each image that came from the one before it."""
        if not (self.cutmix_alpha or self.mixup_alpha) or rng.random() >= self.mix_prob:
            return 0.0
        if self.mixup_alpha and (not self.cutmix_alpha or rng.random() < 0.5):
            return mixup(pixel_values, self.mixup_alpha, rng)
        return cutmix(pixel_values, self.cutmix_alpha, rng)

    def _label_vectors(self, rows: RowBatch) -> Tensor:
        """Return (batch, classes) labels. Class ids become one-hot, and soft or regression labels stay as they are."""
        labels = stack_labels(rows)
        if labels is None:
            raise UserError(f"A training row needs a `label`; got the keys {list(rows[0])}.")
        labels = labels.reshape(len(rows), -1)
        are_class_ids = labels.shape[1] == 1 and (self.num_labels > 1 or not labels.is_floating_point())
        if not are_class_ids:
            if labels.shape[1] != self.num_labels:
                raise UserError(f"A label must be a class id or {self.num_labels} numbers; got {labels.shape[1]}.")
            return labels.float()
        ids = labels[:, 0].long()
        outside = ids[(ids < 0) | (ids >= self.num_labels)]
        if len(outside):
            raise UserError(f"The label {int(outside[0])} is outside the {self.num_labels} classes.")
        return F.one_hot(ids, self.num_labels).float()

    def _warn_if_nothing_is_mixed(self) -> None:
        mixes = self.mix_prob and (self.cutmix_alpha or self.mixup_alpha)
        if (mixes or self.label_smoothing_factor) and not self._has_mixed and not self._has_warned:
            self._has_warned.fill_(True)
            logger.warning(
                "CutMixCollator has mixed and smoothed nothing so far, because it takes rows that hold `pixel_values` "
                "for evaluation rows. To train on them with CutMix, call `collator.attach(trainer)`, or use "
                "`collator.training_batch` as your own loader's `collate_fn`."
            )

    def scoring_batch(self, rows: RowBatch) -> Mapping[str, Any]:
        names = [row.get("name") and str(row["name"]) for row in rows]
        return {**self.evaluation_batch(rows), "names": names}

    def configure(self, trainer: "Trainer") -> None:
        super().configure(trainer)
        # transformers' own classifiers take soft labels for a multi-label problem, and would train on the wrong loss.
        is_stock = any(_is_stock_single_label(module) for module in trainer.model.modules())
        if is_stock and self.num_labels > 1 and trainer.compute_loss_func is None:
            trainer.compute_loss_func = _soft_cross_entropy


def _is_stock_single_label(module: Any) -> bool:
    name = f"{type(module).__module__}.{type(module).__name__}"
    is_stock = name.startswith("transformers.") and name.endswith("ForImageClassification")
    return is_stock and module.config.problem_type in (None, "single_label_classification")


def _soft_cross_entropy(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
    return weigh_for_step(F.cross_entropy(outputs.logits.float(), labels), labels, num_items_in_batch)
