"""Moves each class's threshold to where its IoU is best, and stores that in the head's bias.

A thin class's area depends much on its threshold, since most of its pixels lie at its edge. The shift is part of the
weights, so pipelines, the remote code and exports all give the same masks.
"""

import logging

import torch
from torch import Tensor
from transformers import TrainerState

from ...backbones.spec import label_names
from ...core.errors import some
from ...data.splitting import subset_indices
from ...metrics.iou import ConfusionMatrix
from ...models import IGNORE
from ..stages import Stages
from .views import PhotoViews

logger = logging.getLogger(__name__)

_PHOTOS = 16
_MIN_PHOTOS = 3  # a class that fewer of those show stays as it is, since its shift would fit only them
_SCORES_PER_PHOTO = 2**20
_SHIFTS = sorted((quarter / 4 for quarter in range(-16, 17)), key=abs)  # of equally good ones, the smallest wins


def best_shifts(logits: Tensor, truth: Tensor) -> Tensor:
    """Return what to add to each class of (classes, pixels) logits, so that its IoU is highest if the others stay.

    The largest class is not shifted, and nor is one that the pixels lack.
    """
    areas = truth.bincount(minlength=len(logits))
    shifts = torch.zeros(len(logits))
    (first, second), (winner, _) = logits.topk(2, dim=0)
    for class_id in set(truth.unique().tolist()) - {int(areas.argmax())}:
        lead = logits[class_id] - torch.where(winner == class_id, second, first)
        is_true = truth == class_id
        ious = [((lead > -shift) & is_true).sum() / ((lead > -shift) | is_true).sum() for shift in _SHIFTS]
        shifts[class_id] = _SHIFTS[ious.index(max(ious))]
    return shifts


def _mean_iou(logits: Tensor, truth: Tensor) -> float:
    return ConfusionMatrix(len(logits)).add_image(logits.argmax(0)[None], truth[None]).compute()["mean_iou"] or 0.0


def calibrate(views: PhotoViews, stages: Stages, state: TrainerState) -> None:
    """Calibrate the trained model on some of the training photos. Every process takes the same ones."""
    is_frozen = stages.trains_head_alone(state.global_step - 1)
    generator = torch.Generator().manual_seed(0)
    all_logits = []
    all_truth = []
    for index in subset_indices(len(views.rows), _PHOTOS).tolist():
        photo = views.fit_to_patches(*views.rescale(views.rows[index]), seed=index)
        logits = views.logits(photo["image"], is_frozen).flatten(1).cpu()
        truth = photo["mask"].flatten().long()
        places = (truth != IGNORE).nonzero()[:, 0]
        places = places[torch.randperm(len(places), generator=generator)[: _SCORES_PER_PHOTO // len(logits)]]
        all_logits.append(logits[:, places])
        all_truth.append(truth[places])
    logits, truth = torch.cat(all_logits, dim=1), torch.cat(all_truth)
    shifts = best_shifts(logits, truth)
    photos_by_class = sum(truth.bincount(minlength=len(shifts)).sign() for truth in all_truth)
    shifts[photos_by_class < min(_MIN_PHOTOS, len(all_truth))] = 0
    if _mean_iou(logits + shifts[:, None], truth) <= _mean_iou(logits, truth):  # each shift was chosen alone
        shifts.zero_()
    bias = views.model.segmentation_head.predictor.bias
    bias.data += shifts.to(bias)
    by_name = zip(label_names(views.model.config), shifts, strict=True)
    shifted = [f"{name} {shift:+g}" for name, shift in by_name if shift]
    logger.info(f"Calibrated the classes' logits: {some(shifted) or 'no change'}.")
