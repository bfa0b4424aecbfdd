"""Cross-entropy with class weights and a Dice term, for data whose classes are uneven."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_outputs import SemanticSegmenterOutput

from ...core.options import Options, Share
from ...data.loading import Data
from ...models import IGNORE, resize
from ...transforms.collator import weigh_for_step
from ...transforms.crops import resize_mask

_STRIDE = 4  # the loss samples every fourth pixel, unless the head predicts more finely
_THIN_STRIDE = 2
_MIN_SHARE = 1e-4


@dataclass(kw_only=True, frozen=True)
class LossOptions(Options):
    """What is added to plain cross-entropy.

    Attributes:
        dice_weight: The weight of one minus the mean Dice score, over the classes that a batch has.
        class_weight_power: Weigh each class by `share ** -class_weight_power`, from its share of the training pixels.
    """

    dice_weight: NonNegativeFloat = 0.0
    class_weight_power: Share = 0.0


def class_weights(data: Data, power: float) -> Tensor:
    """Return weights whose mean over the training pixels is 1."""
    assert data.mask_format is not None
    pixels = torch.zeros(len(data.class_names))
    for value, count in data.train_survey.pixels.items():
        index = data.mask_format.class_id(value)
        if index is not None and index != IGNORE:
            pixels[index] += count
    shares = (pixels / pixels.sum().clamp_min(1)).clamp_min(_MIN_SHARE)
    weights = shares**-power
    return weights * shares.sum() / (weights * shares).sum()


def balanced_loss(logits: Tensor, masks: Tensor, weights: Tensor, dice_weight: float, stride: int = _STRIDE) -> Tensor:
    """Return the loss of a head's own (batch, classes, rows, columns) logits, for masks that cover the same area.

    It is taken at every `stride`-th pixel, which is several times faster, and scores the same unless a class is thin.
    """
    size = [max(own, side // stride) for own, side in zip(logits.shape[2:], masks.shape[1:], strict=True)]
    ids = resize_mask(masks, size)
    log_probabilities = resize(logits.float(), size).log_softmax(1)
    is_labelled = (ids != IGNORE)[:, None]
    pixel_losses = F.nll_loss(log_probabilities, ids, weights.to(logits.device), reduction="none")
    loss = pixel_losses.sum() / is_labelled.sum().clamp_min(1)
    if not dice_weight:
        return loss
    probabilities = log_probabilities.exp() * is_labelled
    truth = torch.zeros_like(probabilities).scatter_(1, ids.clamp_min(0)[:, None], is_labelled.float())
    overlap = (probabilities * truth).sum((0, 2, 3))  # (classes,)
    true_pixels = truth.sum((0, 2, 3))
    dice = 2 * overlap / (probabilities.sum((0, 2, 3)) + true_pixels + 1)
    is_present = true_pixels > 0
    return loss + dice_weight * ((1 - dice) * is_present).sum() / is_present.sum().clamp_min(1)


@dataclass
class BalancedLoss:
    """`balanced_loss` as a Trainer's `compute_loss_func`, for a model that is called with `upsample_logits=False`."""

    model: PreTrainedModel
    weights: Tensor
    dice_weight: float
    has_thin_classes: bool = False

    def __call__(self, outputs: SemanticSegmenterOutput, labels: Tensor, num_items_in_batch: Tensor | None) -> Tensor:
        masks = self.model.pad(labels, IGNORE)
        stride = _THIN_STRIDE if self.has_thin_classes else _STRIDE
        loss = balanced_loss(outputs.logits, masks, self.weights, self.dice_weight, stride)
        return weigh_for_step(loss, masks, num_items_in_batch)
