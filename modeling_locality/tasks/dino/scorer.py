"""Scores the DINO teacher's features by k-NN accuracy during training."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...analysis.protocols.pooled import Features, knn_scores
from ...core.devices import to_model
from ...metrics.scorer import Accuracy, Scorer
from .model import Dino


def teacher_features(model: Dino, pixel_values: Tensor) -> Tensor:
    encoder = model.teacher["encoder"]
    return encoder(to_model(pixel_values, encoder)).pooler_output.float().cpu().clone()


class KnnScorer(Scorer):
    """Classifies by the nearest neighbours in `memory`, the labelled features. Without it, only images are counted."""

    metric: Accuracy

    def __init__(self, memory: Features | None = None) -> None:
        super().__init__()
        self.memory = memory
        self.metric = Accuracy()

    def add(self, model: Dino, batch: Mapping[str, Tensor]) -> None:
        if self.memory is not None and "labels" in batch:
            num_labels = int(self.memory[1].max()) + 1
            scores = knn_scores(self.memory, teacher_features(model, batch["pixel_values"]), num_labels)
            self.metric.add(scores, batch["labels"])
        self.count(len(batch["pixel_values"]))

    def compute(self) -> dict[str, Any]:
        scores = super().compute()
        if not self.metric.counts[0]:
            return {"samples": scores["samples"]}
        return {"knn_accuracy": scores["accuracy"], "samples": scores["samples"]}
