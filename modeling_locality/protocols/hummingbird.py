"""Segmentation by retrieval, with no training (Hummingbird, arXiv 2306.01667).

A memory holds the unit-length features of training patches, each with the class histogram of its pixels. A query
patch mixes the histograms of its 30 nearest with weights softmax(cos / 0.02). Unlike the authors' evaluation, ignored
pixels stay out of the histograms and classes are not Hungarian-matched.
"""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.loading import ModelSource, open_backbone
from ..core.devices import precision
from ..core.errors import UserError
from ..core.progress import progress
from ..data.decoding.photos import Intensity
from ..data.loading import Trained, load_labelled
from ..data.options import DataOptions, MaskOptions
from ..features.observer import Observer, Watcher
from ..features.whole_photos import WholePhotos
from ..metrics.iou import ConfusionMatrix
from ..metrics.layout import TokenLayout
from ..models.image_processing_locality import resized_argmax
from ..models.losses import IGNORE
from .mask_details import mask_details
from .neighbours import nearest
from .options import EvaluationOptions

NEIGHBOURS, TEMPERATURE = 30, 0.02


class _LastBlock(Watcher):
    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        self.patches, self.grid = hidden_states[0, layout.num_prefix :], layout.grid


def patch_histograms(mask: Tensor, grid: tuple[int, int], num_labels: int) -> Tensor:
    """(patches, classes) pixel counts, for a grid that covers the mask."""
    rows, columns = ((2 * torch.arange(n) + 1) * cells // (2 * n) for n, cells in zip(mask.shape, grid, strict=True))
    bins = ((rows[:, None] * grid[1] + columns) * num_labels + mask)[mask != IGNORE]
    return torch.bincount(bins, minlength=grid[0] * grid[1] * num_labels).view(-1, num_labels).float()


def retrieve(keys: Tensor, histograms: Tensor, queries: Tensor) -> Tensor:
    cosines, indices = nearest(keys, queries, NEIGHBOURS)
    return F.embedding_bag(indices, histograms, per_sample_weights=(cosines / TEMPERATURE).softmax(1), mode="sum")


def score_hummingbird(
    source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions
) -> dict[str, Any]:
    """The memory takes at most 4 * memory_size * (width + classes) bytes, and a search 1,024 * memory_size more."""
    pretrained, backbone = open_backbone(source, device=options.device)
    loaded = load_labelled(data, masks, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    assert loaded.mask_format is not None
    num_labels, train = len(loaded.class_names), loaded.rows["train"]
    count = len(train) if isinstance(train, Sized) else data.max_train_samples
    if count is None:
        raise UserError("To share the memory among a stream's images, give `--max_train_samples`.")
    photos, last = WholePhotos(pretrained, backbone, options.input_size), _LastBlock()
    observer = Observer(backbone, [last])

    def features(image: Tensor) -> Tensor:
        with precision(backbone.encoder, options.bf16):
            observer(photos(image))
        return F.normalize(last.patches.float())

    generator, filled = torch.Generator().manual_seed(0), 0
    for index, row in enumerate(progress(train, "Filling the memory")):
        patches = features(row["image"])
        if index == 0:
            keys, histograms = (patches.new_empty(options.memory_size, n) for n in (patches.shape[1], num_labels))
        counts = patch_histograms(row["mask"], last.grid, num_labels)
        labelled = counts.sum(1).nonzero().squeeze(1)
        room = options.memory_size * (index + 1) // count - filled  # an even share, and what earlier images left
        chosen = labelled[torch.randperm(len(labelled), generator=generator)[:room]]
        keys[filled : filled + len(chosen)] = patches[chosen]
        histograms[filled : filled + len(chosen)] = F.normalize(counts[chosen], p=1)
        filled += len(chosen)

    matrix, samples = ConfusionMatrix(num_labels, loaded.mask_format.ignored_class), 0
    for row in progress(loaded.rows["eval"], "Scoring"):
        scores = retrieve(keys[:filled], histograms[:filled], features(row["image"]))
        matrix.add(resized_argmax(scores.T.unflatten(1, last.grid), row["mask"].shape), row["mask"])
        samples += 1
    details = {"protocol": "hummingbird", "memory_patches": filled, "class_names": loaded.class_names}
    details |= mask_details(photos.processor, loaded.mask_format)
    return matrix.compute() | {"samples": samples, "split": loaded.eval_name} | details
