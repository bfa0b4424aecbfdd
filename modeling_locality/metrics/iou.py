"""Streaming IoU. It keeps one tensor of counts, which processes can simply add up."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UserError
from ..models.losses import IGNORE

_PIXELS_AT_ONCE = 2**21  # each takes some 40 bytes while it is counted


class ConfusionMatrix:
    """`counts[truth, prediction]`, over the pixels that are not ignored."""

    def __init__(self, num_labels: int, ignore_index: int | None = IGNORE) -> None:
        self.num_labels, self.ignore_index = num_labels, IGNORE if ignore_index is None else ignore_index
        self.counts = torch.zeros(num_labels, num_labels, dtype=torch.long)

    def add(self, prediction: Tensor, truth: Tensor, repeats: Tensor | None = None) -> None:
        """Count each (truth, prediction) pair once, or `repeats` times."""
        if prediction.shape != truth.shape:
            raise UserError(f"A prediction is {tuple(prediction.shape)} but its mask is {tuple(truth.shape)}.")
        for start in range(0, truth.numel(), _PIXELS_AT_ONCE):
            part = slice(start, start + _PIXELS_AT_ONCE)
            counts = None if repeats is None else repeats.flatten()[part]
            self._add(prediction.flatten()[part].cpu().long(), truth.flatten()[part].cpu().long(), counts)

    def _add(self, prediction: Tensor, truth: Tensor, repeats: Tensor | None) -> None:
        scored = (truth != self.ignore_index) & (truth != IGNORE)
        prediction, truth = prediction[scored], truth[scored]
        for name, ids in (("mask", truth), ("prediction", prediction)):
            if len(ids) and not 0 <= ids.min() <= ids.max() < self.num_labels:
                value = ids.min() if ids.min() < 0 else ids.max()
                raise UserError(f"A {name} holds {value}, which is outside the {self.num_labels} classes.")
        pairs = truth.mul_(self.num_labels).add_(prediction)
        weights = None if repeats is None else repeats[scored].double()
        self.counts += torch.bincount(pairs, weights, self.num_labels**2).long().view_as(self.counts)

    def hits_and_unions(self) -> tuple[Tensor, Tensor]:
        """Return each class's intersection and union. An ignored class has neither."""
        hits = self.counts.diagonal()
        unions = self.counts.sum(0) + self.counts.sum(1) - hits
        if 0 <= self.ignore_index < self.num_labels:
            unions[self.ignore_index] = 0
        return hits, unions

    def add_image(self, prediction: Tensor, truth: Tensor) -> "ConfusionMatrix":
        """Count one image, and return the matrix of it alone."""
        own = ConfusionMatrix(self.num_labels, self.ignore_index)
        own.add(prediction, truth)
        self.counts += own.counts
        return own

    def class_counts(self) -> np.ndarray:
        """Return rows of (class, intersection, union), for the classes that occur."""
        hits, unions = self.hits_and_unions()
        return torch.stack([torch.arange(len(hits)), hits, unions], 1)[unions > 0].numpy()

    def compute(self) -> dict[str, Any]:
        """A class absent from both masks and predictions has no IoU (None), and is left out of the mean."""
        hits, unions = self.hits_and_unions()
        per_class = [hit / union if union else None for hit, union in zip(hits.tolist(), unions.tolist(), strict=True)]
        present = [iou for iou in per_class if iou is not None]
        pixels = int(self.counts.sum())
        if not pixels:
            raise UserError("Every pixel of the masks is ignored, so there is nothing to score.")
        return {
            "mean_iou": sum(present) / len(present),
            "pixel_accuracy": int(hits.sum()) / pixels,
            "per_class_iou": per_class,
            "num_pixels": pixels,
        }
