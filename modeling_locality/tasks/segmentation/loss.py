"""Cross-entropy with class weights and a Dice term, for data whose classes are uneven."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.validation import require_between
from ...data.loading import Data
from ...models.losses import IGNORE
from ...models.segmentation_heads import resize
from ...transforms.crops import resize_mask

_STRIDE = 4  # pixels between the points that the loss looks at, unless the head is finer
_MIN_SHARE = 1e-4


@dataclass(kw_only=True, frozen=True)
class LossOptions:
    """What is added to plain cross-entropy.

    Attributes:
        dice_weight: The weight of one minus the mean Dice score, over the classes that a batch has.
        class_weight_power: Weigh each class by its share of the training pixels to the minus this. 0 is no weights.
    """

    dice_weight: float = 0.0
    class_weight_power: float = 0.0

    def __post_init__(self) -> None:
        require_between(self, 0, torch.inf, "dice_weight")
        require_between(self, 0, 1, "class_weight_power")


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


def balanced_loss(logits: Tensor, masks: Tensor, weights: Tensor, dice_weight: float) -> Tensor:
    """Return the loss of a head's own (batch, classes, rows, columns) logits, for masks that cover the same area.

    It is taken at about a quarter of the masks' resolution, which is several times faster and scores the same.
    """
    size = [max(own, side // _STRIDE) for own, side in zip(logits.shape[2:], masks.shape[1:], strict=True)]
    ids, log_probabilities = resize_mask(masks, size), resize(logits.float(), size).log_softmax(1)
    is_labelled = (ids != IGNORE)[:, None]
    pixel_losses = F.nll_loss(log_probabilities, ids, weights.to(logits.device), reduction="none")
    loss = pixel_losses.sum() / is_labelled.sum().clamp_min(1)
    if not dice_weight:
        return loss
    probabilities = log_probabilities.exp() * is_labelled
    truth = torch.zeros_like(probabilities).scatter_(1, ids.clamp_min(0)[:, None], is_labelled.float())
    overlap, predicted, true = (values.sum((0, 2, 3)) for values in (probabilities * truth, probabilities, truth))
    misses = (1 - 2 * overlap / (predicted + true + 1)) * (true > 0)
    return loss + dice_weight * misses.sum() / (true > 0).sum().clamp_min(1)
