"""Whole photos with the frozen encoder's features, computed once, for training the head alone on crops of them."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import TrainingArguments

from ...core.devices import evaluating, to_model
from ...core.storage import Json
from ...core.validation import require_between
from ...data.rows import ImageRows
from ...models.configuration_base import as_pair
from ...models.losses import IGNORE
from ...models.modeling_base import SegmentationModel
from ...transforms.normalization import mean_and_std, normalize
from .collator import SegmentationCollator

logger = logging.getLogger(__name__)

# A view costs as much as six to ten steps, and a short run must have time for both.
STEPS_PER_FIRST_VIEW, STEPS_PER_SECOND_VIEW = 2, 5
_SCALES = (1.0, 1.2)  # of a photo's first and second view. The second is mirrored, if flips are allowed.
_MAX_PATCHES = 2048  # of a view. A larger photo gives a part of itself.


@dataclass(kw_only=True, frozen=True)
class HeadFirst:
    """The first stage of a run.

    Attributes:
        head_first_steps: Train the head alone for this many steps, on features that are computed once.
        feature_cache_gb: The most memory that those features take, in each process.
    """

    head_first_steps: int = 0
    feature_cache_gb: float = 3.0

    def __post_init__(self) -> None:
        require_between(self, 0, torch.inf, "head_first_steps", "feature_cache_gb")


class _View(NamedTuple):
    """All three cover the same area, in whole patches."""

    image: Tensor
    mask: Tensor
    features: list[Tensor]  # (rows, columns, width) each


class FrozenViews:
    """Views join a few steps apart, until there are two of each photo or the memory is spent.

    Which views there are, and which a step draws, follow from the step alone, so a resumed run is the same.
    """

    def __init__(
        self,
        model: SegmentationModel,
        rows: ImageRows,
        collator: SegmentationCollator,
        args: TrainingArguments,
        gb: float,
    ) -> None:
        self.model, self.rows, self.collator, self.args = model, rows, collator, args
        self.stride = model.base_model.stride
        self.size = [-(-side // self.stride) * self.stride for side in as_pair(collator.crop_size or 224)]
        photos = np.random.default_rng(args.seed).permutation(len(rows))
        self._photos = np.resize(photos, max(len(rows), args.world_size))[args.process_index :: args.world_size]
        self._views: list[_View] = []
        self._room = gb * 2**30

    def _compute(self, number: int) -> _View:
        turn, place = divmod(number, len(self._photos))
        [pair] = self.collator.scoring_batch([self.rows[int(self._photos[place])]])
        image, mask = self.collator.rescaled(pair["image"], pair["mask"], _SCALES[turn])
        if turn and self.collator.flip_prob:
            image, mask = image.flip(-1), mask.flip(-1)
        if mask.numel() > _MAX_PATCHES * self.stride**2:
            part = [max(side, math.isqrt(_MAX_PATCHES) * self.stride) for side in self.size]
            top, left = self.collator.draw_corner(mask, part, np.random.default_rng([self.args.seed, number]))
            image, mask = (each[..., top : top + part[0], left : left + part[1]] for each in (image, mask))
        margins = (0, max(self.size[1] - mask.shape[1], 0), 0, max(self.size[0] - mask.shape[0], 0))
        mask = self.model.pad(F.pad(mask.short(), margins, value=IGNORE), IGNORE)
        # The mean colour is what the model's own padding amounts to.
        canvas = mean_and_std(self.collator.processor)[0].round().byte().expand(3, *mask.shape).clone()
        canvas[:, : image.shape[1], : image.shape[2]] = image
        with evaluating(self.model):
            maps = self.model.head_inputs(to_model(normalize(canvas, self.collator.processor)[None], self.model))
        return _View(canvas, mask, [each[0].permute(1, 2, 0).bfloat16().contiguous().cpu() for each in maps])

    def grow(self, step: int) -> None:
        photos = len(self._photos)
        first = min(self.args.train_batch_size + step // STEPS_PER_FIRST_VIEW, photos)
        wanted = first + min(max(step - photos * STEPS_PER_FIRST_VIEW, 0) // STEPS_PER_SECOND_VIEW, photos)
        while len(self._views) < wanted and (self._room > 0 or not self._views):
            view = self._compute(len(self._views))
            self._views.append(view)
            self._room -= sum(tensor.nbytes for tensor in (view.image, view.mask, *view.features))
            if self._room <= 0 and len(self._views) < photos:
                logger.warning(
                    f"`feature_cache_gb` holds {len(self._views)} of the {photos} photos. The head learns from those, "
                    "and the others are used once the backbone joins."
                )

    def _crop(self, view: _View, rng: np.random.Generator) -> list[Tensor]:
        corner = [
            round(start / self.stride) * self.stride for start in self.collator.draw_corner(view.mask, self.size, rng)
        ]

        def box(cell: int) -> list[slice]:
            return [slice(start // cell, (start + side) // cell) for start, side in zip(corner, self.size, strict=True)]

        features = [each[*box(len(view.mask) // len(each))] for each in view.features]
        return [view.image[:, *box(1)], view.mask[*box(1)], *features]

    def batches(self, step: int) -> Iterator[Json]:
        """Yield as many batches for this step as are asked for."""
        self.grow(step)
        count, rng = len(self._views), np.random.default_rng([self.args.seed, self.args.process_index, step])
        while True:
            chosen = rng.integers(count, size=self.args.train_batch_size)
            crops = [self._crop(self._views[index], rng) for index in chosen]
            images, masks, *features = (torch.stack(parts) for parts in zip(*crops, strict=True))
            yield {
                "pixel_values": normalize(images, self.collator.processor),
                "labels": masks.long(),
                "feature_maps": [each.permute(0, 3, 1, 2).to(self.model.dtype) for each in features],
            }
