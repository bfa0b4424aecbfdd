"""The supervised losses: softmax cross-entropy for class ids, soft targets and masks, and the other problem types."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

IGNORE = -100  # the one label that the Trainer leaves out of `num_items_in_batch`


LOGITS_AT_ONCE = 2**26


def _at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def share_of_step(loss: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Weigh a batch's mean loss, so that the parts of a step sum to the mean over the whole step.

    Args:
        num_items_in_batch: The Trainer's count of label elements other than -100, over all accumulated batches and
            processes.
    """
    if num_items_in_batch is None:
        return loss
    return loss * ((labels != IGNORE).sum() / torch.as_tensor(num_items_in_batch).clamp_min(1))


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = IGNORE) -> Tensor:
    """Return the mean loss over what is labelled, and 0 when nothing is.

    Args:
        logits: With the classes on axis 1.
        labels: Class ids, or soft targets in the shape of `logits`.
    """
    logits = _at_least_float32(logits)
    if labels.shape == logits.shape:
        return F.cross_entropy(logits, labels.to(logits.dtype))
    if labels.is_floating_point():
        raise ValueError(
            f"Float `labels` are soft targets and must have the logits' shape {tuple(logits.shape)}; got "
            f"{tuple(labels.shape)}. Give class ids as integers."
        )
    labels = labels.long()
    ids = labels.masked_fill(labels == ignore_index, IGNORE)
    return F.cross_entropy(logits, ids, reduction="none").sum() / (ids != IGNORE).sum().clamp_min(1)


def upsampled_cross_entropy(
    coarse: Tensor, upsample: Callable[[Tensor], Tensor], masks: Tensor, ignore_index: int
) -> Tensor:
    """Return the `cross_entropy` of `upsample(coarse)`. A large batch is upsampled in parts, forward and backward."""
    images = max(1, LOGITS_AT_ONCE // (coarse.shape[1] * masks.shape[-2] * masks.shape[-1]))
    if images >= len(coarse) or masks.is_floating_point():
        return cross_entropy(upsample(coarse), masks, ignore_index)

    def count(ids: Tensor) -> Tensor:
        return ((ids.long() != ignore_index) & (ids.long() != IGNORE)).sum()

    def total(logits: Tensor, ids: Tensor) -> Tensor:
        return cross_entropy(upsample(logits), ids, ignore_index) * count(ids)

    parts = zip(coarse.split(images), masks.split(images), strict=True)
    totals = [checkpoint(total, *part, use_reentrant=False, preserve_rng_state=False) for part in parts]
    return torch.stack(totals).sum() / count(masks).clamp_min(1)


def classification_loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """Return the mean loss of (batch, outputs) logits. Unlike in transformers, float labels never imply multi-label."""
    logits = _at_least_float32(logits)
    if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
        return F.mse_loss(logits, labels.to(logits.dtype).reshape(logits.shape))
    if problem_type == "multi_label_classification":
        if labels.shape != logits.shape:
            raise ValueError(f"Multi-label `labels` must be {tuple(logits.shape)}; got {tuple(labels.shape)}.")
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
    is_column_of_ids = labels.shape == (len(logits), 1) and not labels.is_floating_point()
    return cross_entropy(logits, labels[:, 0] if is_column_of_ids else labels)
