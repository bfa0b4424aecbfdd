"""A cache of the frozen backbone's features for whole photos, from which the head trains on crops."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel, TrainingArguments

from ...analysis.features.disk_cache import DiskCache
from ...core.devices import evaluating, to_model
from ...core.errors import RunError
from ...core.storage import write_failure
from ...data.rows import ImageRows, Row
from ...models import IGNORE, as_pair
from ...transforms.processors import mean_and_std, normalize
from ...transforms.segmentation_collator import SegmentationCollator

# Computing a view costs as much as six to ten steps of the head, and a short run must have time for both.
_STEPS_PER_FIRST_VIEW = 2
_STEPS_PER_SECOND_VIEW = 5
_SECOND_VIEW_SCALE = 1.2
_MAX_PATCHES = 2048  # in one view; a larger photo is cropped


class View(NamedTuple):
    """A photo or a part of one, with its mask and its features. All cover the same area, in whole patches."""

    image: Tensor  # (3, height, width); uint8 for a whole photo, and normalised for a crop
    mask: Tensor  # (height, width)
    features: list[Tensor]  # (rows, columns, width) for each block that the head reads


def as_batch(crops: Sequence[View], dtype: torch.dtype) -> dict[str, Any]:
    """Return the model's inputs. If the crops have features, `feature_maps` take the place of the backbone."""
    images, masks, features = zip(*crops, strict=True)
    batch: dict[str, Any] = {"pixel_values": torch.stack(images), "labels": torch.stack(masks).long()}
    if features[0]:
        by_block = zip(*features, strict=True)
        batch["feature_maps"] = [torch.stack(maps).permute(0, 3, 1, 2).to(dtype) for maps in by_block]
    return batch


class FeatureCache:
    """Holds up to two views of each training photo: one as it is, and one mirrored and enlarged.

    Views are added a few steps apart. Which views exist depends only on the step, so a resumed run has the same ones.
    Once the memory is full, the remaining photos' first views go to the disk, and no second view is added.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        rows: ImageRows,
        collator: SegmentationCollator,
        args: TrainingArguments,
        max_bytes: float,
    ) -> None:
        self.model = model
        self.rows = rows
        self.collator = collator
        self.args = args
        self.stride = model.base_model.stride
        self.crop_size = [math.ceil(side / self.stride) * self.stride for side in as_pair(collator.crop_size or 224)]
        order = np.random.default_rng(args.seed).permutation(len(rows))
        order = np.resize(order, max(len(rows), args.world_size))  # every process needs a photo
        self._photos = order[args.process_index :: args.world_size]
        self._views: list[View | Path] = []
        self._free_bytes = max_bytes
        self._spill_folder: TemporaryDirectory | None = None
        self._spill_prefix = f".feature-cache-{args.process_index}-"
        for left_by_a_kill in Path(args.output_dir).glob(f"{self._spill_prefix}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)

    def num_photos_at(self, step: int) -> int:
        """Return how many different photos the caches of all processes hold at this step."""
        per_process = self.args.train_batch_size + step // _STEPS_PER_FIRST_VIEW
        return min(per_process * self.args.world_size, len(self.rows))

    def grow(self, step: int) -> None:
        """Compute the views that are due by this step."""
        num_photos = len(self._photos)
        first_views = min(self.args.train_batch_size + step // _STEPS_PER_FIRST_VIEW, num_photos)
        later_steps = max(step - num_photos * _STEPS_PER_FIRST_VIEW, 0)
        second_views = min(later_steps // _STEPS_PER_SECOND_VIEW, num_photos)
        while len(self._views) < first_views + second_views:
            if self._free_bytes > 0:
                view = self._compute_view(len(self._views))
                self._free_bytes -= sum(tensor.nbytes for tensor in (view.image, view.mask, *view.features))
                self._views.append(view)
            elif len(self._views) < num_photos:
                self._views.append(self._spill(self._compute_view(len(self._views))))
            else:
                return

    def _compute_view(self, number: int) -> View:
        row = self.rows[int(self._photos[number % len(self._photos)])]
        photo = self.fit_to_patches(*self.rescale(row, is_second=number >= len(self._photos)), seed=number)
        features = self.disk_cache(normalize(photo["image"], self.collator.processor)[None])
        return View(photo["image"], photo["mask"], features)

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

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Run the model without gradients, in the run's precision."""
        dtype = torch.float16 if self.args.fp16 else torch.bfloat16
        with evaluating(self.model), torch.autocast(self.args.device.type, dtype, self.args.fp16 or self.args.bf16):
            yield

    def compute_features(self, pixel_values: Tensor) -> list[Tensor]:
        """Run the backbone on a batch of one image."""
        with self.predicting():
            maps = self.model.head_inputs(to_model(pixel_values, self.model))
        return [each[0].permute(1, 2, 0).bfloat16().contiguous().cpu() for each in maps]

    @cached_property
    def disk_cache(self) -> DiskCache:
        variant = ("head", self.args.fp16, self.args.bf16, self.args.tf32)
        return DiskCache(self.model.base_model, self.compute_features, variant)

    def _spill(self, view: View) -> Path:
        folder = Path(self.args.output_dir)  # the system's temporary folder may itself be in memory
        try:
            if self._spill_folder is None:
                self._spill_folder = TemporaryDirectory(prefix=self._spill_prefix, dir=folder)
            path = Path(self._spill_folder.name, f"{len(self._views)}.safetensors")
            tensors = (view.image, view.mask, *view.features)
            save_file({str(index): tensor.contiguous() for index, tensor in enumerate(tensors)}, path)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Could not write the features that exceed `feature_cache_gb` in {folder}: "
                f"{write_failure(error, folder)}. Free some space, and run the same command to resume."
            ) from error
        return path

    def _read(self, index: int) -> View:
        view = self._views[index]
        if isinstance(view, View):
            return view
        stored = load_file(view)
        image, mask, *features = (stored[str(place)] for place in range(len(stored)))
        return View(image, mask, features)

    def draw_crop(self, index: int, rng: np.random.Generator) -> View:
        """Return a random crop of a view, aligned with its patches."""
        view = self._read(index)
        corner = self.collator.draw_corner(view.mask, self.crop_size, rng)
        top, left = (round(start / self.stride) * self.stride for start in corner)
        bottom = top + self.crop_size[0]
        right = left + self.crop_size[1]
        features = []
        for feature_map in view.features:
            cell = len(view.mask) // len(feature_map)  # in pixels; each of Swin's stages has its own
            features.append(feature_map[top // cell : bottom // cell, left // cell : right // cell])
        pixel_values = normalize(view.image[:, top:bottom, left:right], self.collator.processor)
        return View(pixel_values, view.mask[top:bottom, left:right], features)

    def draw_batch(self, rng: np.random.Generator) -> dict[str, Any]:
        chosen = rng.integers(len(self._views), size=self.args.train_batch_size)
        return as_batch([self.draw_crop(index, rng) for index in chosen], self.model.dtype)

    def clear(self) -> None:
        self._views.clear()
        if self._spill_folder is not None:
            self._spill_folder.cleanup()
