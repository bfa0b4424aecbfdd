"""Makes the most of a few masks, with CutMix views of labelled photos and of photos that the model labels itself.

A view is a crop of one photo with a box of another pasted in, and its mask is pasted in the same way. It passes through
the backbone after the pasting, so the head meets each class in surroundings that no photo has.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...data.rows import ImageRows, Row
from ...models import IGNORE
from ...transforms.cutmix import cutmix_box
from ...transforms.processors import scaling_processor
from .views import PhotoViews, View

_FEW_MASKS = 50
_MASKS_PER_MINUTE = 5
_STEPS_PER_VIEW = 3
_VIEWS_PER_UNLABELED_PHOTO = 6
_KEPT_VIEWS = 256
_KEPT_PHOTOS = 64
_CUTMIX_SHARE = 0.75  # of a batch; the rest are crops of whole photos' features
_UNLABELED_SHARE = 0.5  # of the crops in the views
_MIN_CONFIDENCE = 0.8
_FEATURE_DROPOUT = 0.3
# The model starts to label photos itself after this many steps, or after this share of a shorter run.
_STEPS_BEFORE_LABELLING = 400
_SHARE_BEFORE_LABELLING = 0.15


def views_pay_off(num_masks: int, minutes: float | None, has_unlabeled: bool) -> bool:
    """Say whether views gain more than the steps that they cost, which are half of a timed run's."""
    if minutes and num_masks > _MASKS_PER_MINUTE * max(minutes, 1):
        return False
    return num_masks <= _FEW_MASKS or has_unlabeled


@dataclass
class CutMixViews(PhotoViews):
    """Beside the whole photos, holds the latest CutMix views. It adds a new one every few steps."""

    unlabeled: ImageRows | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._labels_photos = False
        unscaled = scaling_processor(None, self.collator.processor)  # the photos that it gets are at the model's scale
        self._augment = replace(self.collator, image_processor=unscaled, crop_size=self.crop_size)
        self._labelled_photo = lru_cache(_KEPT_PHOTOS)(lambda index: self.rescale(self.rows[index]))
        self._model_labelled: deque[Row] = deque(maxlen=_KEPT_PHOTOS)

    def clear(self) -> None:
        super().clear()
        self._mixed: deque[View] = deque(maxlen=_KEPT_VIEWS)
        self._num_mixed = 0

    def _start_labelling(self, step: int, num_steps: int) -> None:
        first_step = min(_STEPS_BEFORE_LABELLING, _SHARE_BEFORE_LABELLING * num_steps)
        self._labels_photos |= self.unlabeled is not None and step >= first_step

    def grow(self, step: int, num_steps: int) -> None:
        super().grow(step, num_steps)
        self._start_labelling(step, num_steps)
        due = step // _STEPS_PER_VIEW + 1
        for number in range(max(self._num_mixed, due - _KEPT_VIEWS), due):
            view = self._mix(number)
            features = [maps.bfloat16().contiguous().cpu() for maps in self.compute_features(view.image[None])]
            self._mixed.append(view._replace(features=features))
        self._num_mixed = due

    def head_batch(self, rng: np.random.Generator) -> dict[str, Any]:
        views = []
        for _ in range(self.args.train_batch_size):
            if rng.random() < _CUTMIX_SHARE:
                views.append(self._mixed[rng.integers(len(self._mixed))])
            else:
                views.append(self.draw_crop(int(rng.integers(len(self._views))), rng))
        batch = self.as_batch(views)
        for maps in batch["feature_maps"]:
            is_kept = rng.random((*maps.shape[:2], 1, 1)) >= _FEATURE_DROPOUT
            maps *= torch.from_numpy(is_kept).to(maps.device) / (1 - _FEATURE_DROPOUT)
        return batch

    def backbone_batch(self, rng: np.random.Generator, step: int, num_steps: int) -> dict[str, Any]:
        self._start_labelling(step, num_steps)
        numbers = rng.integers(2**31, size=self.args.train_batch_size).tolist()
        return self.as_batch([self._mix(number, is_frozen=False) for number in numbers])

    def _mix(self, number: int, is_frozen: bool = True) -> View:
        """Return the CutMix view with this number, without features."""
        rng = np.random.default_rng([self.args.seed, self.args.process_index, number, 1])
        if self._labels_photos and (number % _VIEWS_PER_UNLABELED_PHOTO == 0 or not self._model_labelled):
            self._label_photo(number // _VIEWS_PER_UNLABELED_PHOTO, is_frozen)
        photos = []
        for _ in range(2):
            if self._model_labelled and rng.random() < _UNLABELED_SHARE:
                photo = self._model_labelled[rng.integers(len(self._model_labelled))]
            else:
                image, mask = self._labelled_photo(int(rng.integers(len(self.rows))))
                photo = self.fit_to_patches(image, mask, seed=number)
            photos.append(photo | {"sample_seed": rng.integers(2**62)})
        crops = self._augment.training_batch(photos)
        rows, columns, _ = cutmix_box(self.crop_size, rng.random(), rng.integers(self.crop_size).tolist())
        for pair in crops.values():
            pair[0, ..., rows, columns] = pair[1, ..., rows, columns]
        return View(crops["pixel_values"][0].clone(), crops["labels"][0].short(), [])

    def _label_photo(self, number: int, is_frozen: bool) -> None:
        """Segment the next unlabelled photo, and keep its mask where the model is sure."""
        assert self.unlabeled is not None
        index = (number * self.args.world_size + self.args.process_index) % len(self.unlabeled)
        image = self.unlabeled[index]["image"]
        row = {"image": image, "mask": torch.zeros(image.shape[1:], dtype=torch.uint8)}
        photo = self.fit_to_patches(*self.rescale(row), seed=index)
        confidence, ids = self.logits(photo["image"], is_frozen).softmax(0).max(0)
        is_unknown = (confidence.cpu() < _MIN_CONFIDENCE) | (photo["mask"] == IGNORE)
        self._model_labelled.append(photo | {"mask": ids.short().cpu().masked_fill(is_unknown, IGNORE)})
