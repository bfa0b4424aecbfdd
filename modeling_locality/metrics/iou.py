"""Computes IoU from a confusion matrix. Several processes get their joint score by summing their matrices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UserError
from ..models import IGNORE

_PIXELS_AT_ONCE = 2**21  # each pixel takes about 40 bytes while it is counted


class ConfusionMatrix:
    """Counts pixels in `counts[true class, predicted class]`, leaving out the ignored ones."""

    def __init__(self, num_labels: int, ignore_index: int | None = IGNORE) -> None:
        self.num_labels = num_labels
        self.ignore_index = IGNORE if ignore_index is None else ignore_index
        self.counts = torch.zeros(num_labels, num_labels, dtype=torch.long)

    def add(self, prediction: Tensor, truth: Tensor) -> None:
        if prediction.shape != truth.shape:
            raise UserError(f"A prediction is {tuple(prediction.shape)} but its mask is {tuple(truth.shape)}.")
        predictions = prediction.flatten().split(_PIXELS_AT_ONCE)
        for predicted, true in zip(predictions, truth.flatten().split(_PIXELS_AT_ONCE), strict=True):
            self.add_pairs(predicted.cpu().long(), true.cpu().long())

    def add_pairs(self, prediction: Tensor, truth: Tensor, repeats: Tensor | None = None) -> None:
        """Count each pair of class ids in two flat tensors once, or as often as `repeats` says."""
        scored = (truth != self.ignore_index) & (truth != IGNORE)
        for name, ids in (("mask", truth), ("prediction", prediction)):
            unknown = ids[scored & ((ids < 0) | (ids >= self.num_labels))]
            if len(unknown):
                raise UserError(f"A {name} holds {unknown[0]}, which is outside the {self.num_labels} classes.")
        cells = (truth * self.num_labels + prediction)[scored]
        weights = None if repeats is None else repeats[scored].double()
        self.counts += torch.bincount(cells, weights, self.num_labels**2).long().view_as(self.counts)

    def add_image(self, prediction: Tensor, truth: Tensor) -> "ConfusionMatrix":
        """Count one image, and return a matrix of that image alone."""
        own = ConfusionMatrix(self.num_labels, self.ignore_index)
        own.add(prediction, truth)
        self.counts += own.counts
        return own

    def class_counts(self) -> np.ndarray:
        """Return rows of (class, intersection, union), for the classes that occur and are not ignored."""
        intersections = self.counts.diagonal()
        unions = self.counts.sum(0) + self.counts.sum(1) - intersections
        classes = torch.arange(self.num_labels)
        return torch.stack([classes, intersections, unions], 1)[(unions > 0) & (classes != self.ignore_index)].numpy()

    def compute(self) -> dict[str, Any]:
        """Return the scores. A class in neither masks nor predictions has the IoU None, and the mean leaves it out."""
        ious = {index: intersection / union for index, intersection, union in self.class_counts().tolist()}
        pixels = int(self.counts.sum())
        if not pixels:
            raise UserError("Every pixel of the masks is ignored, so there is nothing to score.")
        return {
            "mean_iou": sum(ious.values()) / len(ious),
            "pixel_accuracy": int(self.counts.trace()) / pixels,
            "per_class_iou": [ious.get(index) for index in range(self.num_labels)],
            "num_pixels": pixels,
        }
