"""Softmax cross-entropy for class ids, soft targets and masks."""

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORE = -100  # the one label that the Trainer leaves out of `num_items_in_batch`


def cross_entropy(
    logits: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None = None, ignore_index: int = IGNORE
) -> Tensor:
    """The mean loss over what is labelled, and 0 when nothing is. Classes are on axis 1.

    Args:
        labels: Class ids, or soft targets in the shape of `logits`.
        num_items_in_batch: The Trainer's count of label elements other than -100 over all accumulated batches and
            processes. The mean is weighted by this batch's share of it, so the parts sum to the whole batch's mean.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if labels.shape == logits.shape:
        loss = F.cross_entropy(logits, labels.to(logits.dtype))
    elif labels.is_floating_point():
        raise ValueError(
            f"Float `labels` are soft targets and must have the logits' shape {tuple(logits.shape)}; got "
            f"{tuple(labels.shape)}. Give class ids as integers."
        )
    else:
        labels = labels.long()
        ids = labels.masked_fill(labels == ignore_index, IGNORE)
        loss = F.cross_entropy(logits, ids, reduction="none").sum() / (ids != IGNORE).sum().clamp_min(1)
    if num_items_in_batch is None:
        return loss
    return loss * ((labels != IGNORE).sum() / torch.as_tensor(num_items_in_batch).clamp_min(1))
