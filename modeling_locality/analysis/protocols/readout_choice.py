"""Chooses a readout by cross-validation on labelled training images, from one forward pass over them.

Each candidate is scored as Hummingbird would score it: every image retrieves its labels from the other images. All
candidates, the model's present readout included, are taken after the final LayerNorm, as a segmentation head gets them.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...backbones.backbone import Backbone, Readout
from ...backbones.hooks import HookedModel
from ...backbones.loading import Pretrained
from ...core.errors import UserError
from ...core.progress import progress
from ...data.labels import Trained
from ...data.loading import load_labelled
from ...data.options import DataOptions, MaskOptions
from ...data.rows import Row
from ...metrics.intervals import ImageCounts, difference_interval, score_of
from ...metrics.iou import ConfusionMatrix
from ...models import IGNORE
from ...transforms.crops import resize_mask
from ...transforms.photos import Intensity
from ..features.frames import WholePhotos
from ..features.patches import PatchHook, apply_readout
from .hummingbird import patch_histograms, retrieve_mask

DEFAULT_IMAGES = 48
MIN_IMAGES = 8
MAX_PATCHES = 40_000  # The features of this many patches take 0.7 GB for a base-sized model.
SMOOTHINGS = (0.7, 0.0, 0.5, 0.9)  # The blocks are chosen with the first of these.
LEVEL = 0.99  # The confidence level is stricter than usual, because we test the best of some ten candidates.
_MEMORY_PER_CHANNEL = 4  # The memory grows with the model's width, so the search costs about one forward pass.
_CELLS_PER_PATCH = 4  # Masks are shrunk to 4x4 cells per patch before scoring.


class _Sample(NamedTuple):
    normalized: dict[int, Tensor]  # (1, rows, columns, width) features by block
    grid: tuple[int, int]
    histograms: Tensor  # (patches, classes)
    mask: Tensor


class Candidate(NamedTuple):
    """A readout, its score, and the interval of its gain over the first candidate. None is the plain last block."""

    readout: Readout | None
    mean_iou: float
    interval: list[float]


@dataclasses.dataclass
class ReadoutChoice:
    """The scored candidates. The first one is the readout that the model already has."""

    candidates: list[Candidate]
    num_images: int

    @property
    def winner(self) -> Readout | None:
        """The readout that the model should have: the best candidate if its gain is clear, or else the present one."""
        best = max(self.candidates, key=lambda candidate: candidate.mean_iou)
        return best.readout if best.interval[0] > 0 else self.candidates[0].readout


def block_candidates(depth: int) -> list[tuple[int, ...]]:
    """Return the sets of blocks to try. For 12 blocks, they are 12, 11, 10, 9, 11-12, 9-11 and 7-12."""
    step = max(depth // 12, 1)
    spans = [(block, block) for block in range(depth, depth - 4 * step, -step)]
    spans += [(depth - step, depth), (depth - 3 * step, depth - step), (depth // 2 + 1, depth)]
    return [tuple(range(first, last + 1)) for first, last in dict.fromkeys(spans) if first >= 1]


def _extract(backbone: Backbone, photos: WholePhotos, rows: Iterable[Row], num_labels: int) -> list[_Sample]:
    hook = PatchHook(backbone, chain.from_iterable(block_candidates(len(backbone.blocks))))
    model = HookedModel(backbone, [hook])
    samples = []
    num_patches = 0
    for row in progress(rows, "Extracting features"):
        model(photos(row["image"]))
        grid = (hook.last.shape[1], hook.last.shape[2])
        mask = resize_mask(row["mask"], [_CELLS_PER_PATCH * side for side in grid])
        if (mask == IGNORE).all():
            continue
        histograms = F.normalize(patch_histograms(mask, grid, num_labels), p=1).to(hook.last.device)
        samples.append(_Sample(dict(hook.normalized), grid, histograms, mask))
        num_patches += len(histograms)
        if num_patches >= MAX_PATCHES and len(samples) >= MIN_IMAGES:
            break
    return samples


def _cross_validate(samples: Sequence[_Sample], readout: Readout, matrix: ConfusionMatrix) -> ImageCounts:
    """Segment each image from a memory of the other images' patches, and return each image's class counts."""
    histograms = torch.cat([sample.histograms for sample in samples])
    sizes = [len(sample.histograms) for sample in samples]
    features = F.normalize(torch.cat([apply_readout(sample.normalized, readout).flatten(0, 2) for sample in samples]))
    image_of_patch = torch.arange(len(samples)).repeat_interleave(torch.tensor(sizes))
    labelled = histograms.sum(1).nonzero().squeeze(1).cpu()
    order = torch.randperm(len(labelled), generator=torch.Generator().manual_seed(0))
    memory = labelled[order[: _MEMORY_PER_CHANNEL * features.shape[1]]]
    counts = []
    for index, (sample, queries) in enumerate(zip(samples, features.split(sizes), strict=True)):
        others = memory[image_of_patch[memory] != index]
        mask = retrieve_mask(features[others], histograms[others], queries.unflatten(0, sample.grid), sample.mask.shape)
        counts.append(matrix.add_image(mask, sample.mask).class_counts())
    return counts


def choose_readout(
    pretrained: Pretrained,
    backbone: Backbone,
    data: DataOptions,
    masks: MaskOptions,
    input_size: int | Sequence[int] | None,
) -> ReadoutChoice:
    """Score the model's present readout, each set of blocks at one smoothing, and the best set at the others."""
    data = dataclasses.replace(data, max_train_samples=data.max_train_samples or DEFAULT_IMAGES)
    loaded = load_labelled(data, masks, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    assert loaded.mask_format is not None
    matrix = ConfusionMatrix(len(loaded.class_names), loaded.mask_format.ignored_class)
    samples = _extract(backbone, WholePhotos(pretrained, backbone, input_size), loaded.rows["train"], matrix.num_labels)
    if len(samples) < MIN_IMAGES:
        raise UserError(
            f"Choosing a readout takes at least {MIN_IMAGES} labelled training images; got {len(samples)}, "
            "besides those that `evaluate` scores."
        )
    depth = len(backbone.blocks)
    present = backbone.readout or Readout((depth,))
    baseline = _cross_validate(samples, present, matrix)
    candidates = {present: Candidate(backbone.readout, score_of(baseline), [0.0, 0.0])}

    def score(blocks: tuple[int, ...], smoothing: float = SMOOTHINGS[0]) -> float:
        readout = Readout(blocks, smoothing)
        if readout not in candidates:
            counts = _cross_validate(samples, readout, matrix)
            interval = difference_interval(baseline, counts, LEVEL) or [0.0, 0.0]
            candidates[readout] = Candidate(readout, score_of(counts), interval)
        return candidates[readout].mean_iou

    best_blocks = max(block_candidates(depth), key=score)
    for smoothing in SMOOTHINGS[1:]:
        score(best_blocks, smoothing)
    return ReadoutChoice(list(candidates.values()), len(samples))
