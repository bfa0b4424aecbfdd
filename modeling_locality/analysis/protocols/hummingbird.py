"""The Hummingbird protocol (arXiv 2306.01667), which segments by retrieval and needs no training.

A memory holds the unit-length features of training patches, each with the class histogram of its pixels. A query
patch mixes the histograms of its 30 nearest neighbours with weights softmax(cos / 0.02). Unlike in the authors'
evaluation, ignored pixels stay out of the histograms and classes are not Hungarian-matched.

The features are the last block's output before the final LayerNorm, as in the LocAt paper. A readout always includes
that LayerNorm, which moves the score by itself, so a model that is compared with a readout must get it too.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence, Sized

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...backbones.hooks import HookedModel
from ...backbones.loading import ModelSource, has_readout, open_backbone
from ...core.devices import precision
from ...core.errors import UserError
from ...core.progress import progress
from ...data.labels import Trained
from ...data.loading import Data, load_labelled
from ...data.options import DataOptions, MaskOptions
from ...metrics.iou import ConfusionMatrix
from ...models import IGNORE
from ...models.image_processing_locality import resized_argmax
from ...transforms.photos import Intensity
from ..features.frames import WholePhotos
from ..features.patches import PatchHook
from .options import EvaluationOptions
from .pooled import nearest
from .scored import Scored, mask_details

logger = logging.getLogger(__name__)

NEIGHBOURS = 30
TEMPERATURE = 0.02


def patch_histograms(mask: Tensor, grid: tuple[int, int], num_labels: int) -> Tensor:
    """Return the (patches, classes) pixel counts of a mask. Each pixel counts for the patch under its centre."""
    height, width = mask.shape
    rows = (2 * torch.arange(height) + 1) * grid[0] // (2 * height)
    columns = (2 * torch.arange(width) + 1) * grid[1] // (2 * width)
    patches = rows[:, None] * grid[1] + columns
    bins = (patches * num_labels + mask)[mask != IGNORE]
    return torch.bincount(bins, minlength=grid[0] * grid[1] * num_labels).view(-1, num_labels).float()


def retrieve(keys: Tensor, histograms: Tensor, queries: Tensor) -> Tensor:
    """Return each query's class scores, as the weighted mean of its nearest keys' histograms."""
    cosines, indices = nearest(keys, queries, NEIGHBOURS)
    return F.embedding_bag(indices, histograms, per_sample_weights=(cosines / TEMPERATURE).softmax(1), mode="sum")


def retrieve_mask(keys: Tensor, histograms: Tensor, patches: Tensor, size: Sequence[int]) -> Tensor:
    """Return the predicted mask, at `size`, for one image's (rows, columns, width) features."""
    scores = retrieve(keys, histograms, F.normalize(patches.flatten(0, 1)))
    return resized_argmax(scores.T.unflatten(1, patches.shape[:2]), size)


class Hummingbird:
    """Stores `num_images` training images, and then scores others. Each comes as (rows, columns, width) features.

    The memory takes at most 4 * memory_size * (width + classes) bytes, and a search takes 1,024 * memory_size more.
    """

    def __init__(self, data: Data, memory_size: int, num_images: int) -> None:
        assert data.mask_format is not None
        self.matrix = ConfusionMatrix(len(data.class_names), data.mask_format.ignored_class)
        self.memory_size = memory_size
        self.num_images = num_images
        self._generator = torch.Generator().manual_seed(0)
        self._stored_images = self._stored_patches = self._scored_images = 0
        self._image_counts: list[np.ndarray] = []

    def store(self, patches: Tensor, mask: Tensor) -> None:
        rows, columns, width = patches.shape
        if not self._stored_images:
            self._keys = patches.new_empty(self.memory_size, width)
            self._histograms = patches.new_empty(self.memory_size, self.matrix.num_labels)
        self._stored_images += 1
        counts = patch_histograms(mask, (rows, columns), self.matrix.num_labels)
        labelled = counts.sum(1).nonzero().squeeze(1)
        # Each image may fill an even share of the memory, plus whatever earlier images left unused.
        room = self.memory_size * self._stored_images // self.num_images - self._stored_patches
        chosen = labelled[torch.randperm(len(labelled), generator=self._generator)[:room]]
        places = slice(self._stored_patches, self._stored_patches + len(chosen))
        self._keys[places] = F.normalize(patches.flatten(0, 1))[chosen]
        self._histograms[places] = F.normalize(counts[chosen], p=1)
        self._stored_patches += len(chosen)

    def score(self, patches: Tensor, mask: Tensor) -> None:
        stored = slice(self._stored_patches)
        predicted = retrieve_mask(self._keys[stored], self._histograms[stored], patches, mask.shape)
        image_matrix = self.matrix.add_image(predicted, mask)
        if image_matrix.counts.any():
            self._image_counts.append(image_matrix.class_counts())
        self._scored_images += 1

    def result(self, details: Mapping[str, object]) -> Scored:
        sizes = {"samples": self._scored_images, "protocol": "hummingbird", "memory_patches": self._stored_patches}
        return Scored.with_interval({**self.matrix.compute(), **sizes, **details}, "mean_iou", self._image_counts)


def with_equal_norms(options: EvaluationOptions, sources: Sequence[ModelSource]) -> EvaluationOptions:
    """Return the options for scoring `sources` side by side: if one has a readout, all get the final LayerNorm."""
    if options.final_norm or not any(has_readout(source) for source in sources):
        return options
    logger.info("A readout includes the final LayerNorm. Give `--final_norm` to other scores that you compare with it.")
    return dataclasses.replace(options, final_norm=True)


def score_hummingbird(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    pretrained, backbone = open_backbone(source, device=options.device)
    loaded = load_labelled(data, masks, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    assert loaded.mask_format is not None
    train = loaded.rows["train"]
    count = len(train) if isinstance(train, Sized) else data.max_train_samples
    if count is None:
        raise UserError("To share the memory among a stream's images, give `--max_train_samples`.")
    photos = WholePhotos(pretrained, backbone, options.input_size)
    hook = PatchHook(backbone)
    model = HookedModel(backbone, [hook])
    final_norm = options.final_norm or backbone.readout is not None

    def features(image: Tensor) -> Tensor:
        with precision(backbone.encoder, options.bf16):
            model(photos(image))
        return hook.features()[0] if final_norm else hook.last[0].float()

    hummingbird = Hummingbird(loaded, options.memory_size, count)
    for row in progress(train, "Filling the memory"):
        hummingbird.store(features(row["image"]), row["mask"])
    for row in progress(loaded.rows["eval"], "Scoring"):
        hummingbird.score(features(row["image"]), row["mask"])
    details = {"split": loaded.eval_name, "class_names": loaded.class_names, "final_norm": final_norm}
    return hummingbird.result(details | mask_details(photos.processor, loaded.mask_format))
