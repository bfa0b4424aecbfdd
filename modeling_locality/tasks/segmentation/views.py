"""Whole photos with the frozen backbone's features, from which a segmenter's head trains on crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.devices import to_model
from ...core.spool import Spooled
from ...data.rows import Row
from ...models import IGNORE, as_pair
from ...transforms.processors import mean_and_std, normalize
from ...transforms.segmentation_collator import SegmentationCollator
from ..stages import Views

# Computing a view costs as much as six to ten steps of the head, and a short run must have time for both.
_STEPS_PER_FIRST_VIEW = 2
_STEPS_PER_SECOND_VIEW = 5
_SECOND_VIEW_SCALE = 1.2
_MAX_PATCHES = 2048  # in one view; a larger photo is cropped


class View(NamedTuple):
    """A photo or a part of one, with its mask and its features. All cover the same area, in whole patches."""

    image: Tensor  # (3, height, width); uint8 for a whole photo, and normalised for a crop
    mask: Tensor  # (height, width)
    features: list[Tensor]  # (1, rows, columns, width) for each block that the head reads


@dataclass
class PhotoViews(Views):
    """Holds up to two views of each training photo: one as it is, and one mirrored and enlarged.

    Views are added a few steps apart. Which views exist depends only on the step, so a resumed run has the same ones.
    Once `memory_bytes` are full, the remaining photos' first views go to the disk, and no second view is added.
    """

    collator: SegmentationCollator
    memory_bytes: float

    def __post_init__(self) -> None:
        self.stride = self.model.base_model.stride
        sides = as_pair(self.collator.crop_size or 224)
        self.crop_size = [math.ceil(side / self.stride) * self.stride for side in sides]
        order = np.random.default_rng(self.args.seed).permutation(len(self.rows))
        order = np.resize(order, max(len(order), self.args.world_size))  # every process needs a photo
        self._photos = order[self.args.process_index :: self.args.world_size]
        self.clear()

    def clear(self) -> None:
        self._views: Spooled[View] = Spooled(memory_bytes=self.memory_bytes, folder=self.args.output_dir)

    def num_photos_at(self, step: int) -> int:
        per_process = self.args.train_batch_size + step // _STEPS_PER_FIRST_VIEW
        return min(per_process * self.args.world_size, len(self.rows))

    def grow(self, step: int, num_steps: int) -> None:
        num_photos = len(self._photos)
        first_views = min(self.args.train_batch_size + step // _STEPS_PER_FIRST_VIEW, num_photos)
        later_steps = max(step - num_photos * _STEPS_PER_FIRST_VIEW, 0)
        second_views = min(later_steps // _STEPS_PER_SECOND_VIEW, num_photos)
        for number in range(len(self._views), first_views + second_views):
            is_second = number >= num_photos
            if is_second and self._views.free_bytes <= 0:
                return
            row = self.rows[int(self._photos[number % num_photos])]
            photo = self.fit_to_patches(*self.rescale(row, is_second), seed=number)
            features = self.cache(normalize(photo["image"], self.collator.processor)[None])
            num_bytes = sum(tensor.nbytes for tensor in (*photo.values(), *features))
            self._views.append(View(photo["image"], photo["mask"], features), num_bytes)

    def rescale(self, row: Row, is_second: bool = False) -> tuple[Tensor, Tensor]:
        """Return a row's photo and mask at the model's scale, or as their second view."""
        [pair] = self.collator.scoring_batch([row])
        image, mask = self.collator.rescaled(pair["image"], pair["mask"], _SECOND_VIEW_SCALE if is_second else 1.0)
        if is_second and self.collator.flip_prob:
            image = image.flip(-1)
            mask = mask.flip(-1)
        return image, mask.short()

    def fit_to_patches(self, image: Tensor, mask: Tensor, seed: int) -> Row:
        """Return the `image` and `mask` in whole patches. `seed` places the crop of a very large photo."""
        if mask.numel() > _MAX_PATCHES * self.stride**2:
            height, width = (max(side, math.isqrt(_MAX_PATCHES) * self.stride) for side in self.crop_size)
            rng = np.random.default_rng([self.args.seed, seed])
            top, left = self.collator.draw_corner(mask, (height, width), rng)
            image = image[:, top : top + height, left : left + width]
            mask = mask[top : top + height, left : left + width]

        # Pad to at least one crop, and to whole patches. The mean colour becomes 0, like the model's own padding.
        bottom = max(self.crop_size[0] - mask.shape[0], 0)
        right = max(self.crop_size[1] - mask.shape[1], 0)
        mask = self.model.pad(F.pad(mask, (0, right, 0, bottom), value=IGNORE), IGNORE)
        mean, _ = mean_and_std(self.collator.processor)
        padded = mean.round().byte().expand(3, *mask.shape).clone()
        padded[:, : image.shape[1], : image.shape[2]] = image
        return {"image": padded, "mask": mask}

    def logits(self, image: Tensor, is_frozen: bool) -> Tensor:
        """Return the model's (classes, height, width) logits for an image from `fit_to_patches`."""
        pixel_values = normalize(image, self.collator.processor)[None]
        features = self.cache(pixel_values) if is_frozen else self.compute_features(pixel_values)
        maps = self.feature_maps([each.bfloat16() for each in features])
        with self.predicting():
            return self.model(to_model(pixel_values, self.model), feature_maps=maps).logits[0].float()

    def draw_crop(self, index: int, rng: np.random.Generator) -> View:
        """Return a random crop of a view, aligned with its patches."""
        view = self._views[index]
        corner = self.collator.draw_corner(view.mask, self.crop_size, rng)
        top, left = (round(start / self.stride) * self.stride for start in corner)
        bottom = top + self.crop_size[0]
        right = left + self.crop_size[1]
        features = []
        for feature_map in view.features:
            cell = len(view.mask) // feature_map.shape[1]  # in pixels; each of Swin's stages has its own
            features.append(feature_map[:, top // cell : bottom // cell, left // cell : right // cell])
        pixel_values = normalize(view.image[:, top:bottom, left:right], self.collator.processor)
        return View(pixel_values, view.mask[top:bottom, left:right], features)

    def head_batch(self, rng: np.random.Generator) -> dict[str, Any]:
        chosen = rng.integers(len(self._views), size=self.args.train_batch_size)
        return self.as_batch([self.draw_crop(index, rng) for index in chosen])

    def as_batch(self, crops: Sequence[View]) -> dict[str, Any]:
        images, masks, features = zip(*crops, strict=True)
        batch: dict[str, Any] = {"pixel_values": torch.stack(images), "labels": torch.stack(masks).long()}
        if features[0]:
            batch["feature_maps"] = self.feature_maps([torch.cat(maps) for maps in zip(*features, strict=True)])
        return batch
