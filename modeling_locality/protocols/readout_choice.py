"""Choosing a readout by cross-validation on labelled training images, from one forward pass.

Each candidate is scored as Hummingbird would score it: every image retrieves its labels from the other images.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.backbone import Backbone, Readout
from ..backbones.loading import Pretrained
from ..core.errors import UserError
from ..core.progress import progress
from ..data.decoding.photos import Intensity
from ..data.loading import Trained, load_labelled
from ..data.options import DataOptions, MaskOptions
from ..data.rows import Row
from ..features.observer import Observer
from ..features.readout import BlockPatches
from ..features.whole_photos import WholePhotos
from ..metrics.intervals import ImageCounts, difference_interval, score_of
from ..metrics.iou import ConfusionMatrix
from ..models.losses import IGNORE
from ..models.readout import read_out
from ..transforms.crops import resize_mask
from .hummingbird import patch_histograms, retrieve_mask

DEFAULT_IMAGES, MIN_IMAGES = 48, 8
MAX_PATCHES = 40_000  # past `MIN_IMAGES`, no more are kept: 0.9 GB for a base-sized model
SMOOTHINGS = (0.7, 0.0, 0.5, 0.9)  # the blocks are chosen at the first
LEVEL = 0.99  # stricter than usual, as the best of some ten candidates is tested
_MEMORY_PER_CHANNEL = 4  # a narrow model's pass is cheap, so its search must be too
_CELLS_PER_PATCH = 4  # masks are scored at this resolution


class _Sample(NamedTuple):
    last: Tensor  # (1, rows, columns, width)
    normalized: dict[int, Tensor]
    histograms: Tensor  # (patches, classes)
    mask: Tensor

    def features(self, readout: Readout | None) -> Tensor:
        if readout is None:
            return F.normalize(self.last.flatten(0, 2))
        patches = read_out([self.normalized[block] for block in readout.blocks], readout.smoothing)
        return F.normalize(patches.flatten(0, 2))


class Candidate(NamedTuple):
    """`readout` is None for the default, and `interval` is that of the gain over the default."""

    readout: Readout | None
    mean_iou: float
    interval: list[float]


@dataclasses.dataclass
class ReadoutChoice:
    """The `candidates` start with the default."""

    candidates: list[Candidate]
    num_images: int

    @property
    def winner(self) -> Readout | None:
        """The best candidate, unless its gain could be noise."""
        best = max(self.candidates, key=lambda candidate: candidate.mean_iou)
        return best.readout if best.interval[0] > 0 else None


def block_candidates(depth: int) -> list[tuple[int, ...]]:
    """Return sets of later blocks. Of 12, they are 12, 11, 10, 9, 11-12, 9-11 and 7-12."""
    step = max(depth // 12, 1)
    singles = [(block, block) for block in range(depth, depth - 4 * step, -step)]
    spans = [*singles, (depth - step, depth), (depth - 3 * step, depth - step), (depth // 2 + 1, depth)]
    return list(dict.fromkeys(tuple(range(first, last + 1)) for first, last in spans if first >= 1))


def _observe(backbone: Backbone, photos: WholePhotos, rows: Iterable[Row], num_labels: int) -> list[_Sample]:
    watcher = BlockPatches(backbone, {block for blocks in block_candidates(len(backbone.blocks)) for block in blocks})
    observer, samples, num_patches = Observer(backbone, [watcher]), [], 0
    for row in progress(rows, "Reading the blocks"):
        observer(photos(row["image"]))
        grid = (watcher.last.shape[1], watcher.last.shape[2])
        mask = resize_mask(row["mask"], [_CELLS_PER_PATCH * side for side in grid])
        if (mask == IGNORE).all():
            continue
        histograms = F.normalize(patch_histograms(mask, grid, num_labels), p=1).to(watcher.last.device)
        samples.append(_Sample(watcher.last.float(), dict(watcher.normalized), histograms, mask))
        num_patches += len(histograms)
        if num_patches >= MAX_PATCHES and len(samples) >= MIN_IMAGES:
            break
    return samples


def _cross_validate(samples: Sequence[_Sample], readout: Readout | None, matrix: ConfusionMatrix) -> ImageCounts:
    histograms = torch.cat([sample.histograms for sample in samples])
    sizes = [len(sample.histograms) for sample in samples]
    features = torch.cat([sample.features(readout) for sample in samples])
    owners = torch.arange(len(samples)).repeat_interleave(torch.tensor(sizes))
    labelled = histograms.sum(1).nonzero().squeeze(1).cpu()
    order = torch.randperm(len(labelled), generator=torch.Generator().manual_seed(0))
    remembered = labelled[order[: _MEMORY_PER_CHANNEL * features.shape[1]]]
    counts = []
    for index, (sample, queries) in enumerate(zip(samples, features.split(sizes), strict=True)):
        others = remembered[owners[remembered] != index]
        mask = retrieve_mask(features[others], histograms[others], queries.view_as(sample.last[0]), sample.mask.shape)
        counts.append(matrix.add_image(mask, sample.mask).class_counts())
    return counts


def choose_readout(
    pretrained: Pretrained,
    backbone: Backbone,
    data: DataOptions,
    masks: MaskOptions,
    input_size: int | Sequence[int] | None,
) -> ReadoutChoice:
    """Score the sets of blocks at one smoothing, and then the other smoothings of the best set."""
    data = dataclasses.replace(data, max_train_samples=data.max_train_samples or DEFAULT_IMAGES)
    loaded = load_labelled(data, masks, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    assert loaded.mask_format is not None
    matrix = ConfusionMatrix(len(loaded.class_names), loaded.mask_format.ignored_class)
    samples = _observe(backbone, WholePhotos(pretrained, backbone, input_size), loaded.rows["train"], matrix.num_labels)
    if len(samples) < MIN_IMAGES:
        raise UserError(
            f"Choosing a readout takes at least {MIN_IMAGES} labelled training images; got {len(samples)}, "
            "besides those that `evaluate` scores."
        )
    default = _cross_validate(samples, None, matrix)

    def scored(readout: Readout) -> Candidate:
        counts = _cross_validate(samples, readout, matrix)
        return Candidate(readout, score_of(counts), difference_interval(default, counts, LEVEL) or [0.0, 0.0])

    depth = len(backbone.blocks)
    by_blocks = {blocks: scored(Readout(blocks, SMOOTHINGS[0])) for blocks in block_candidates(depth)}
    best = max(by_blocks, key=lambda blocks: by_blocks[blocks].mean_iou)
    others = [Readout(best, smoothing) for smoothing in SMOOTHINGS[1:]]
    smoothed = [scored(readout) for readout in others if readout != Readout((depth,))]  # that is the default
    return ReadoutChoice([Candidate(None, score_of(default), [0.0, 0.0]), *by_blocks.values(), *smoothed], len(samples))
