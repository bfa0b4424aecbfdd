"""Computes a segmenter's loss, class map and confidence without holding all its logits at full size."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..models import IGNORE, cross_entropy, resize

LOGITS_AT_ONCE = 2**26
SCORES_AT_ONCE = 2**25
SOFTMAX_ROWS = 8


def lean_segmentation_loss(
    coarse: Tensor, upsample: Callable[[Tensor], Tensor], masks: Tensor, ignore_index: int
) -> Tensor:
    """Return the cross-entropy of `upsample(coarse)`. Both passes upsample a large batch a few images at a time."""
    size = masks.shape[-2:]

    def mean_loss(logits: Tensor, ids: Tensor) -> Tensor:
        return cross_entropy(resize(upsample(logits), size), ids, ignore_index)

    def count(ids: Tensor) -> Tensor:
        return ((ids.long() != ignore_index) & (ids.long() != IGNORE)).sum()

    images = max(1, LOGITS_AT_ONCE // (coarse.shape[1] * size.numel()))
    if images >= len(coarse) or masks.is_floating_point():
        return mean_loss(coarse, masks)
    totals = []
    for logits, ids in zip(coarse.split(images), masks.split(images), strict=True):
        totals.append(checkpoint(mean_loss, logits, ids, use_reentrant=False, preserve_rng_state=False) * count(ids))
    return torch.stack(totals).sum() / count(masks).clamp_min(1)


def resized_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return the class map of (classes, rows, columns) logits at `size`, resizing a few classes at a time."""
    height, width = map(int, size)
    best = logits.new_full((height, width), -torch.inf, dtype=torch.float32)
    ids = logits.new_zeros((height, width), dtype=torch.long)
    step = max(1, SCORES_AT_ONCE // (height * width))
    for start in range(0, len(logits), step):
        scores, indices = resize(logits[None, start : start + step].float(), (height, width))[0].max(0)
        torch.where(scores > best, indices.add_(start), ids, out=ids)
        torch.maximum(scores, best, out=best)
    return ids


def top_probability(logits: Tensor) -> Tensor:
    """Return the likeliest class's probability at each place of (classes, rows, columns) logits, a few rows at once."""
    return torch.cat([rows.float().softmax(0).amax(0) for rows in logits.split(SOFTMAX_ROWS, dim=1)])
