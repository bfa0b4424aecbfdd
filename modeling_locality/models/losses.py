# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The losses of the classifier and the segmenter."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .gaussian_bias import at_least_float32
from .heads import resize, with_nothing

IGNORE = -100  # The Trainer leaves only this label out of `num_items_in_batch`.
LOGITS_AT_ONCE = 2**26
NOTHING_WEIGHT = 0.1  # Most patches show nothing, and would drown a small defect.


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = IGNORE) -> Tensor:
    """Return the mean loss of class ids or soft targets. It is 0, not NaN, when every label is ignored."""
    logits = at_least_float32(logits)
    if labels.shape == logits.shape:
        return F.cross_entropy(logits, labels.to(logits.dtype))
    if labels.is_floating_point():
        raise ValueError(f"`labels` must be integer ids, or soft targets of shape {logits.shape}; got {labels.shape}.")
    ids = labels.long().masked_fill(labels.long() == ignore_index, IGNORE)
    return F.cross_entropy(logits, ids, reduction="none").sum() / (ids != IGNORE).sum().clamp_min(1)


def classification_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """Return the mean loss. Unlike in transformers, float labels are soft targets unless `problem_type` differs."""
    logits = at_least_float32(logits)
    if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
        return F.mse_loss(logits, labels.to(logits.dtype).reshape(logits.shape))
    if problem_type == "multi_label_classification":
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
    is_column_of_ids = labels.shape == (len(logits), 1) and not labels.is_floating_point()
    return cross_entropy(logits, labels[:, 0] if is_column_of_ids else labels)


def patch_loss(patch_logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean loss of (batch, rows, columns) labels, in which the id after the last class is "nothing"."""
    losses = F.cross_entropy(with_nothing(at_least_float32(patch_logits)), labels, reduction="none")
    weights = torch.where(labels == patch_logits.shape[1], NOTHING_WEIGHT, 1.0)
    return (weights * losses).sum() / (labels != IGNORE).sum().clamp_min(1)


def share_of_step(loss: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Weigh a batch's mean loss by its share of the labels in all accumulated batches and processes."""
    if num_items_in_batch is None:
        return loss
    return loss * ((labels != IGNORE).sum() / torch.as_tensor(num_items_in_batch).clamp_min(1))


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
