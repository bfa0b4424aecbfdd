"""The segmentation collator: one random view of each photo and its mask."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F
from transformers import BaseImageProcessor

from ..core.errors import UserError
from ..core.options import NOT_A_RECIPE_KEY, Options, ScaleRange, Share, checked_size
from ..models import IGNORE, LocalityImageProcessor, as_pair
from .collator import RowBatch, TaskCollator, model_processor, row_image
from .crops import require_resizable, resize, resize_mask
from .masks import COLOR, as_mask_tensor, describe_value
from .policies import apply_operations, draw_operations
from .processors import from_transformers_processor, normalize, output_size
from .randomness import RowRandom

if TYPE_CHECKING:
    from transformers import Trainer

_SPARSE_STEP = 3  # a crop on a rare class searches every third pixel
_CHECKED_MASKS = 500
_MASK_KEYS = ("mask", "annotation", "label", "labels")


@dataclass
class SegmentationCollator(TaskCollator, Options):
    """Turns rows of `{"image", "mask"}` into augmented `pixel_values` and `labels`, which are -100 where unlabelled.

    Images and masks are PIL images, arrays or paths. The collator rescales, crops, flips, applies `auto_augment` and
    normalises. Rows that already hold `pixel_values` are only stacked.

    With the stock Trainer, call `collator.attach(trainer)`, so that evaluation is not augmented. A row's optional
    `sample_seed` fixes its random numbers. Without one they come from torch's generator.

    Args:
        num_labels: The number of classes. With it, a mask value outside them is refused by name.
        image_processor: Sets the scale that the model sees photos at, and the mean and std. Its centre crop is
            dropped. By default the Trainer's, or else the model's. Without any, photos keep their size and get
            ImageNet's mean and std.
        crop_size: The size to train on; a smaller view is padded with ignored pixels. By default the processor's, and
            else the first photo's.
        rescale_range: The (low, high) factor on the scale.
        max_class_share: Crop again, up to ten times, while one class fills more than this.
        rare_crop_prob: The chance that a crop is instead placed on one of the photo's classes, with each as likely as
            any other. This favours small classes.
        flip_prob: The chance of a horizontal flip.
        auto_augment: `"jitter"` for brightness, contrast and saturation within 0.4.
        ignore_index: The mask value that marks unlabelled pixels. With over 255 `num_labels`, 255 stays a class.
        reduce_labels: Ignore 0 and subtract 1 from the other values, as ADE20K needs.
    """

    scores_one_by_one = True
    training_flags = {"loss_only": True}

    num_labels: PositiveInt | None = None
    _: KW_ONLY
    image_processor: BaseImageProcessor | None = None
    crop_size: int | Sequence[int] | None = None
    rescale_range: ScaleRange = (0.5, 2.0)
    max_class_share: Share = 0.75
    rare_crop_prob: Share = 0.0
    flip_prob: Share = 0.5
    auto_augment: Literal["jitter"] | None = "jitter"
    ignore_index: int | None = field(default=255, metadata=NOT_A_RECIPE_KEY)
    reduce_labels: bool = field(default=False, metadata=NOT_A_RECIPE_KEY)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._use_processor(self.image_processor)

    def _use_processor(self, given: BaseImageProcessor | None) -> None:
        crop_size = None if self.crop_size is None else checked_size("crop_size", self.crop_size)
        default = LocalityImageProcessor(do_resize=False, tile_size=None if crop_size is None else list(crop_size))
        self.processor = from_transformers_processor(given or default).without_crop()
        self._size = crop_size or self.processor.tile_size or output_size(self.processor)

    def configure(self, trainer: "Trainer") -> None:
        super().configure(trainer)
        num_labels = getattr(getattr(trainer.model, "config", None), "num_labels", None)
        if num_labels == 1:
            raise UserError("A segmenter needs at least two classes, one of which is the background.")
        if num_labels == 2 and self.ignored_value == 255 and _is_black_and_white(trainer.train_dataset):
            raise UserError(
                "The masks hold only 0 and 255, and 255 means unlabelled, so the model would learn only class 0. "
                "Give masks of 0 and 1, such as `np.array(mask) // 255`."
            )

    def choose_processor(self, trainer: "Trainer") -> BaseImageProcessor | None:
        given = self.image_processor or trainer.processing_class or model_processor(trainer.model)
        self._use_processor(given)
        return None if given is None or from_transformers_processor(given).do_center_crop else given

    def training_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        if "pixel_values" in rows[0]:
            return self.evaluation_batch(rows)
        pairs = self.scoring_batch(rows)
        size = as_pair(self._size or self._scaled_size(pairs[0]["mask"].shape))
        random = RowRandom(rows)
        stages = draw_operations(self.auto_augment, random, size) if self.auto_augment else []
        images = []
        masks = []
        for index, (pair, rng) in enumerate(zip(pairs, random.per_row(), strict=True)):
            image, mask = self._view(pair["image"], pair["mask"], size, rng)
            apply_operations(image[None], [[stage[index]] for stage in stages])
            images.append(normalize(image, self.processor))
            masks.append(mask)
        return {"pixel_values": _padded(images, size, 0), "labels": _padded(masks, size, IGNORE)}

    def evaluation_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return whole photos at the processor's scale with masks to match, padded to the batch's largest."""
        images = [self._whole_photo(row) for row in rows]
        size = (max(image.shape[1] for image in images), max(image.shape[2] for image in images))
        batch = {"pixel_values": _padded(images, size, 0)}
        if any(key in rows[0] for key in _MASK_KEYS):
            masks = []
            for row, image in zip(rows, images, strict=True):
                masks.append(resize_mask(self._mask(row), image.shape[1:]).long())
            batch["labels"] = _padded(masks, size, IGNORE)
        return batch

    def scoring_batch(self, rows: RowBatch) -> RowBatch:
        """Return each row's `image` and `mask` as tensors, at their own size."""
        pairs = []
        for row in rows:
            pair: dict[str, Any] = {"mask": self._mask(row), "name": row.get("name")}
            if "pixel_values" in row:
                pair["pixel_values"] = self._whole_photo(row)
            else:
                pair["image"] = row_image(row, self.processor)
                _require_same_size(pair["image"], pair["mask"])
            pairs.append(pair)
        return pairs

    @property
    def ignored_value(self) -> int | None:
        """The mask value that marks unlabelled pixels, unless it is a class."""
        is_a_class = self.ignore_index == 255 and (self.num_labels or 0) > 255
        return None if is_a_class else self.ignore_index

    def _mask(self, row: Mapping[str, Any]) -> Tensor:
        key = next((key for key in _MASK_KEYS if key in row), None)
        if key is None:
            raise UserError(f"A row needs a `mask`; got the keys {list(row)}.")
        values = as_mask_tensor(row[key]).int()
        is_ignored = values == IGNORE
        if self.ignored_value is not None:
            is_ignored |= values == self.ignored_value
        if self.reduce_labels:
            is_ignored |= values == 0
        ids = values - 1 if self.reduce_labels else values
        outside = values[~is_ignored & ((ids < 0) | (ids >= (self.num_labels or COLOR - 1)))]
        if len(outside):
            raise UserError(
                f"A mask holds {describe_value(int(outside[0]))}, which is not a class id. If it marks unlabelled "
                "pixels, give it as `ignore_index`."
            )
        return ids.masked_fill(is_ignored, IGNORE)

    def _whole_photo(self, row: Mapping[str, Any]) -> Tensor:
        if "pixel_values" in row:
            return torch.as_tensor(row["pixel_values"])
        return self.pixel_values(row)

    def _scaled_size(self, shape: Sequence[int], factor: float = 1.0) -> tuple[int, int]:
        height, width = shape
        size = dict(self.processor.size) if self.processor.do_resize else {}
        if size.get("shortest_edge"):
            factor *= size["shortest_edge"] / min(height, width)
        elif size:
            height, width = size["height"], size["width"]
        return max(1, round(height * factor)), max(1, round(width * factor))

    def rescaled(self, image: Tensor, mask: Tensor, factor: float) -> tuple[Tensor, Tensor]:
        """Return a photo and its mask at `factor` times the scale that the model sees photos at."""
        size = self._scaled_size(mask.shape, factor)
        require_resizable(size, min(size))
        return resize(image, size), resize_mask(mask, size)

    def draw_corner(self, mask: Tensor, size: Sequence[int], rng: np.random.Generator) -> list[int]:
        """Return the (top, left) of a crop of `size`."""
        room = [max(whole - part, 0) for whole, part in zip(mask.shape, size, strict=True)]
        if self.rare_crop_prob and rng.random() < self.rare_crop_prob:
            point = _point_on_any_class(mask.numpy(), rng)
            return np.clip(point - rng.integers(size), 0, room).tolist()
        for _ in range(10):
            top, left = (int(rng.integers(length + 1)) for length in room)
            crop = mask[top : top + size[0], left : left + size[1]].numpy()
            counts = np.bincount(crop[crop != IGNORE], minlength=1)
            if 0 < counts.max() <= self.max_class_share * counts.sum():
                break
        return [top, left]

    def _view(
        self, image: Tensor, mask: Tensor, size: Sequence[int], rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        image, mask = self.rescaled(image, mask, rng.uniform(self.rescale_range[0], self.rescale_range[1]))
        top, left = self.draw_corner(mask, size, rng)
        image = image[:, top : top + size[0], left : left + size[1]]
        mask = mask[top : top + size[0], left : left + size[1]].long()
        if rng.random() < self.flip_prob:
            return image.flip(-1), mask.flip(-1)
        return image.clone(), mask  # the jitter works in place, and the row may be cached


def _is_black_and_white(rows: Any) -> bool:
    """Say whether the first masks hold 255, and otherwise only 0. It stops at any other value."""
    if not (isinstance(rows, Sized) and hasattr(rows, "__getitem__")):
        return False
    has_white = False
    for index in range(min(len(rows), _CHECKED_MASKS)):
        row = rows[index]
        mask = next((row[key] for key in _MASK_KEYS if key in row), None)
        values = set() if mask is None else set(as_mask_tensor(mask).unique().tolist())
        if not values or not values <= {0, 255}:
            return False
        has_white |= 255 in values
    return has_white


def _require_same_size(image: Tensor, mask: Tensor) -> None:
    if image.shape[1:] != mask.shape:
        raise UserError(f"A photo's (height, width) is {tuple(image.shape[1:])} but its mask's is {tuple(mask.shape)}.")


def _point_on_any_class(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (y, x) of a pixel, with each class that the mask has as likely as any other."""
    step = 1 if np.mean(mask == IGNORE) > 0.9 else _SPARSE_STEP  # a click may be a single pixel
    sparse = mask[::step, ::step]
    classes = np.flatnonzero(np.bincount(sparse[sparse != IGNORE]))
    points = np.argwhere(sparse == (rng.choice(classes) if len(classes) else IGNORE))
    return points[rng.integers(len(points))] * step


def _padded(items: Sequence[Tensor], size: Sequence[int], value: int) -> Tensor:
    padded = []
    for item in items:
        padded.append(F.pad(item, (0, size[1] - item.shape[-1], 0, size[0] - item.shape[-2]), value=value))
    return torch.stack(padded).contiguous()
