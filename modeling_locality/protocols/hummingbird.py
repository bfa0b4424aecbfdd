"""Segmentation by retrieval, with no training (Hummingbird, arXiv 2306.01667).

A memory holds the unit-length features of training patches, each with the class histogram of its pixels. A query
patch mixes the histograms of its 30 nearest with weights softmax(cos / 0.02). Unlike the authors' evaluation, ignored
pixels stay out of the histograms and classes are not Hungarian-matched. The features are the model's readout, or
without one the last block's output before the final LayerNorm.
"""

from collections.abc import Sequence, Sized

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.loading import ModelSource, open_backbone
from ..core.devices import precision
from ..core.errors import UserError
from ..core.progress import progress
from ..core.storage import Json
from ..data.decoding.photos import Intensity
from ..data.loading import Data, Trained, load_labelled
from ..data.options import DataOptions, MaskOptions
from ..features.observer import Observer
from ..features.readout import BlockPatches
from ..features.whole_photos import WholePhotos
from ..metrics.iou import ConfusionMatrix
from ..models.image_processing_locality import resized_argmax
from ..models.losses import IGNORE
from .mask_details import mask_details
from .neighbours import nearest
from .options import EvaluationOptions
from .scored import Scored

NEIGHBOURS, TEMPERATURE = 30, 0.02


def patch_histograms(mask: Tensor, grid: tuple[int, int], num_labels: int) -> Tensor:
    """(patches, classes) pixel counts, for a grid that covers the mask."""
    rows, columns = ((2 * torch.arange(n) + 1) * cells // (2 * n) for n, cells in zip(mask.shape, grid, strict=True))
    bins = ((rows[:, None] * grid[1] + columns) * num_labels + mask)[mask != IGNORE]
    return torch.bincount(bins, minlength=grid[0] * grid[1] * num_labels).view(-1, num_labels).float()


def retrieve(keys: Tensor, histograms: Tensor, queries: Tensor) -> Tensor:
    cosines, indices = nearest(keys, queries, NEIGHBOURS)
    return F.embedding_bag(indices, histograms, per_sample_weights=(cosines / TEMPERATURE).softmax(1), mode="sum")


def retrieve_mask(keys: Tensor, histograms: Tensor, patches: Tensor, size: Sequence[int]) -> Tensor:
    """Return the class ids, at `size`, of one image's (rows, columns, width) features."""
    scores = retrieve(keys, histograms, F.normalize(patches.flatten(0, 1)))
    return resized_argmax(scores.T.unflatten(1, patches.shape[:2]), size)


class Hummingbird:
    """Remembers `num_images` training images, and then scores others. Each is (rows, columns, width) and its mask.

    The memory takes at most 4 * memory_size * (width + classes) bytes, and a search 1,024 * memory_size more.
    """

    def __init__(self, data: Data, memory_size: int, num_images: int) -> None:
        assert data.mask_format is not None
        self.matrix = ConfusionMatrix(len(data.class_names), data.mask_format.ignored_class)
        self.memory_size, self.num_images = memory_size, num_images
        self._generator = torch.Generator().manual_seed(0)
        self._remembered = self._filled = self._scored = 0
        self._image_counts: list[np.ndarray] = []

    def remember(self, patches: Tensor, mask: Tensor) -> None:
        rows, columns, width = patches.shape
        if not self._remembered:
            self._keys = patches.new_empty(self.memory_size, width)
            self._histograms = patches.new_empty(self.memory_size, self.matrix.num_labels)
        self._remembered += 1
        counts = patch_histograms(mask, (rows, columns), self.matrix.num_labels)
        labelled = counts.sum(1).nonzero().squeeze(1)
        # An even share, and what earlier images left.
        room = self.memory_size * self._remembered // self.num_images - self._filled
        chosen = labelled[torch.randperm(len(labelled), generator=self._generator)[:room]]
        places = slice(self._filled, self._filled + len(chosen))
        self._keys[places] = F.normalize(patches.flatten(0, 1))[chosen]
        self._histograms[places] = F.normalize(counts[chosen], p=1)
        self._filled += len(chosen)

    def score(self, patches: Tensor, mask: Tensor) -> None:
        keys, histograms = self._keys[: self._filled], self._histograms[: self._filled]
        own = self.matrix.add_image(retrieve_mask(keys, histograms, patches, mask.shape), mask)
        if own.counts.any():
            self._image_counts.append(own.class_counts())
        self._scored += 1

    def result(self, details: Json) -> Scored:
        own = {"samples": self._scored, "protocol": "hummingbird", "memory_patches": self._filled}
        return Scored.with_interval(self.matrix.compute() | own | details, "mean_iou", self._image_counts)


def score_hummingbird(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    pretrained, backbone = open_backbone(source, device=options.device)
    loaded = load_labelled(data, masks, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    assert loaded.mask_format is not None
    train = loaded.rows["train"]
    count = len(train) if isinstance(train, Sized) else data.max_train_samples
    if count is None:
        raise UserError("To share the memory among a stream's images, give `--max_train_samples`.")
    photos, blocks = WholePhotos(pretrained, backbone, options.input_size), BlockPatches(backbone)
    observer, hummingbird = Observer(backbone, [blocks]), Hummingbird(loaded, options.memory_size, count)

    def features(image: Tensor) -> Tensor:
        with precision(backbone.encoder, options.bf16):
            observer(photos(image))
        return blocks.read_or_last()[0]

    for row in progress(train, "Filling the memory"):
        hummingbird.remember(features(row["image"]), row["mask"])
    for row in progress(loaded.rows["eval"], "Scoring"):
        hummingbird.score(features(row["image"]), row["mask"])
    details = {"split": loaded.eval_name, "class_names": loaded.class_names}
    return hummingbird.result(details | mask_details(photos.processor, loaded.mask_format))
