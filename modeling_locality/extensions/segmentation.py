"""Computes a segmenter's loss, class map and confidence without holding all its logits at full size."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..models import IGNORE, cross_entropy, resize

LOGITS_AT_ONCE = 2**26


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
