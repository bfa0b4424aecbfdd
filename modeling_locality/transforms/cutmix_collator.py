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
from .collator import (
    RowBatch,
    TaskCollator,
    has_users_loss,
    model_processor,
    row_image,
    stack_column,
    stack_labels,
    weigh_for_step,
)
from .crops import resize, resized_crops, shifted_crops
from .cutmix import cutmix, erase, mixup
from .policies import Policy, apply_operations, draw_operations
from .processors import at_size, from_transformers_processor, normalize, output_size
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
        num_labels: The number of classes. Under a Trainer, by default the model's.
        image_processor: Prepares evaluation rows, and gives the mean and std and the default `crop_size`. By default
            the Trainer's, or else the model's at `crop_size`. Without any, the mean and std are ImageNet's.
        crop_size: The size to train on. Without it and a processor, the first image's size.
        crop_padding: How far a crop may shift, over reflected borders. By default an eighth of the crop.
        crop_scale: Take random resized crops with this (low, high) share of the area instead.
        whole_photo: Squeeze each whole photo into `crop_size`, so that no crop cuts away what its label is about.
        flip_prob: The chance of a horizontal flip.
        auto_augment: AutoAugment's `"cifar10"` or `"imagenet"` policy, `"rand"` (2 operations at magnitude 9), or
            `"jitter"` (brightness, contrast and saturation within 0.4).
        cutmix_alpha: Lambda is drawn from Beta(alpha, alpha); 0 turns CutMix off.
        mixup_alpha: The same for Mixup. With both on, each mixed batch gets one of them.
        mix_prob: The share of batches that are mixed.
        erase_prob: The chance of filling a random box with noise.
        label_smoothing_factor: The share of each target that is spread evenly over the classes.
    """

    num_labels: PositiveInt | None = None
    _: KW_ONLY
    image_processor: BaseImageProcessor | None = None
    crop_size: int | Sequence[int] | None = None
    crop_padding: NonNegativeInt | None = None
    crop_scale: AreaRange | None = None
    whole_photo: bool = False
    flip_prob: Share = 0.5
    auto_augment: Policy | None = None
    cutmix_alpha: NonNegativeFloat = 1.0
    mixup_alpha: NonNegativeFloat = 0.0
    mix_prob: Share = 1.0
    erase_prob: Share = 0.0
    label_smoothing_factor: Share = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.whole_photo and (self.crop_scale or self.crop_padding):
            raise UserError("`crop_scale` and `crop_padding` crop the photo. Set `whole_photo` to false to use them.")
        self._use_processor(self.image_processor)
        # In shared memory, so that data loader workers and the main process all see them change.
        self._has_mixed, self._has_warned = torch.zeros(2, dtype=torch.bool).share_memory_()

    def _use_processor(self, given: BaseImageProcessor | None) -> None:
        crop_size = None if self.crop_size is None else checked_size("crop_size", self.crop_size)
        default = LocalityImageProcessor(size=crop_size, do_resize=bool(crop_size))
        self.processor = from_transformers_processor(given or default)
        self._size = crop_size or output_size(self.processor)

    def choose_processor(self, trainer: "Trainer") -> BaseImageProcessor | None:
        given = self.image_processor or trainer.processing_class
        if given is not None:
            self._use_processor(given)
            return given
        given = model_processor(trainer.model)
        self._use_processor(given)
        if self._size is None or self._size == output_size(self.processor):
            return given
        self.processor = at_size(self.processor, self._size)  # evaluate at the `crop_size` that the model trains on
        return None

    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        if "pixel_values" in rows[0]:
            self._warn_if_nothing_is_mixed()
        return super().__call__(rows)

    def training_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        if self.num_labels is None:
            raise UserError("Give the collator `num_labels`, or call `collator.attach(trainer)` to take the model's.")
        self._has_mixed.fill_(True)
        random = RowRandom(rows)
        pixel_values = stack_column(rows, "pixel_values") if "pixel_values" in rows[0] else self._augment(rows, random)
        if self.erase_prob:
            erase(pixel_values, self.erase_prob, random)
        share = self._mix(pixel_values, random.shared())

        # Each image keeps 1 - share of its own label, and takes the rest from the image before it.
        labels = _label_vectors(rows, self.num_labels)
        smoothing = self.label_smoothing_factor
        targets = torch.full_like(labels, smoothing / self.num_labels)
        targets += labels * ((1 - share) * (1 - smoothing))
        targets += labels.roll(1, 0) * (share * (1 - smoothing))
        return {"pixel_values": pixel_values, "labels": targets}

    def _augment(self, rows: RowBatch, random: RowRandom) -> Tensor:
        images = [row_image(row, self.processor) for row in rows]
        size = self._size or (images[0].shape[1], images[0].shape[2])
        if self.whole_photo:
            crops = shifted_crops([resize(image, size) for image in images], size, 0, self.flip_prob, random)
        elif self.crop_scale is None:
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
        if self.num_labels is None:
            self.num_labels = getattr(getattr(trainer.model, "config", None), "num_labels", None)
        # transformers' own classifiers take soft labels for a multi-label problem, and would train on the wrong loss.
        stock = next(filter(_is_stock_single_label, trainer.model.modules()), None)
        if stock is None or trainer.compute_loss_func is not None:
            return
        if stock.__class__.forward.__module__.startswith("transformers.") and not has_users_loss(trainer):
            trainer.compute_loss_func = _soft_cross_entropy
        else:  # The user's code needs the labels, which `compute_loss_func` would take out of the batch.
            stock.config.problem_type = "single_label_classification"
            stock.loss_function = _mean_cross_entropy
            trainer.model_accepts_loss_kwargs = False


def _label_vectors(rows: RowBatch, num_labels: int) -> Tensor:
    """Return (batch, classes) labels. Class ids become one-hot, and soft or regression labels stay as they are."""
    labels = stack_labels(rows)
    if labels is None:
        raise UserError(f"A training row needs a `label`; got the keys {list(rows[0])}.")
    labels = labels.reshape(len(rows), -1)
    are_class_ids = labels.shape[1] == 1 and (num_labels > 1 or not labels.is_floating_point())
    if not are_class_ids:
        if labels.shape[1] != num_labels:
            raise UserError(f"A label must be a class id or {num_labels} numbers; got {labels.shape[1]}.")
        return labels.float()
    ids = labels[:, 0].long()
    outside = ids[(ids < 0) | (ids >= num_labels)]
    if len(outside):
        raise UserError(f"The label {int(outside[0])} is outside the {num_labels} classes.")
    return F.one_hot(ids, num_labels).float()


def _is_stock_single_label(module: Any) -> bool:
    names = [f"{base.__module__}.{base.__name__}" for base in type(module).__mro__]
    if not any(name.startswith("transformers.") and name.endswith("ForImageClassification") for name in names):
        return False
    return module.config.num_labels > 1 and module.config.problem_type in (None, "single_label_classification")


def _mean_cross_entropy(labels: Tensor, pooled_logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.cross_entropy(pooled_logits.float(), labels)


def _soft_cross_entropy(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
    return weigh_for_step(_mean_cross_entropy(labels, outputs.logits), labels, num_items_in_batch)
