"""Scoring a model on labelled rows. The Trainer and `locality evaluate` both use these."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.masks import MaskFormat
from ..errors import UserError
from ..metrics.scores import Accuracy, ConfusionMatrix
from ..models.losses import IGNORE, cross_entropy
from .devices import to_model
from .segmenting import segment


class Scorer:
    """A metric's counts, and totals for the mean loss. Summing `tensors` over processes gives the exact whole."""

    metric: Accuracy | ConfusionMatrix

    def __init__(self) -> None:
        self.totals = torch.zeros(3, dtype=torch.float64)  # images, summed loss, how many terms that sum has

    @property
    def tensors(self) -> list[Tensor]:
        return [self.totals, self.metric.counts]

    def add(self, model: Any, batch: Any) -> None:
        raise NotImplementedError

    def _count(self, images: int, loss: Tensor | float = 0.0, terms: int = 0) -> None:
        self.totals += torch.tensor([images, float(loss) * terms, terms], dtype=torch.float64)

    def compute(self) -> dict[str, Any]:
        images, loss, terms = self.totals.tolist()
        return ({"loss": loss / terms} if terms else {}) | self.metric.compute() | {"samples": int(images)}


class ClassificationScorer(Scorer):
    metric: Accuracy

    def __init__(self) -> None:
        super().__init__()
        self.metric = Accuracy()

    def add(self, model: Any, batch: Mapping[str, Tensor]) -> None:
        if "labels" not in batch:
            raise UserError("The evaluation rows have no `label`.")
        logits = model(pixel_values=to_model(batch["pixel_values"], model)).logits
        labels = batch["labels"].to(logits.device)
        self.metric.add(logits, labels.argmax(1) if labels.ndim == 2 else labels)
        self._count(len(labels), cross_entropy(logits, labels), len(labels))


class SegmentationScorer(Scorer):
    """Takes rows one by one, and scores each at its mask's own size."""

    metric: ConfusionMatrix

    def __init__(self, processor: Any, num_labels: int, tile_size: Sequence[int] | None = None) -> None:
        super().__init__()
        self.processor, self.tile_size = processor, tile_size
        stored = getattr(processor, "mask_options", None)
        self.metric = ConfusionMatrix(num_labels, MaskFormat(**stored).ignored_class if stored else None)

    def add(self, model: Any, batch: Sequence[Mapping[str, Any]]) -> None:
        for row in batch:
            mask = torch.as_tensor(row["mask"])
            prediction, logits = segment(model, self.processor, row["image"], self.tile_size)
            self.metric.add(prediction, mask)
            if logits is None:
                self._count(1)
                continue
            labels = torch.nn.functional.interpolate(mask[None, None].float(), logits.shape[1:], mode="nearest-exact")
            labels = labels[0].long().to(logits.device)
            self._count(1, cross_entropy(logits[None], labels), int((labels != IGNORE).sum()))
