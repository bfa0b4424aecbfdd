"""Scoring the teacher by k-NN while it trains."""

from collections.abc import Mapping

from torch import Tensor

from ...core.devices import to_model
from ...core.storage import Json
from ...metrics.scorer import Accuracy, Scorer
from ...protocols.neighbours import Features, knn_scores
from .model import Dino


def teacher_features(model: Dino, pixel_values: Tensor) -> Tensor:
    encoder = model.teacher["encoder"]
    return encoder(to_model(pixel_values, encoder)).pooler_output.float().cpu().clone()


class KnnScorer(Scorer):
    """k-NN accuracy where there is a `memory` of labelled features; otherwise only a count."""

    metric: Accuracy

    def __init__(self, memory: Features | None = None) -> None:
        super().__init__()
        self.memory, self.metric = memory, Accuracy()

    def add(self, model: Dino, batch: Mapping[str, Tensor]) -> None:
        if self.memory is not None and "labels" in batch:
            num_labels = int(self.memory[1].max()) + 1
            scores = knn_scores(self.memory, teacher_features(model, batch["pixel_values"]), num_labels)
            self.metric.add(scores, batch["labels"])
        self.count(len(batch["pixel_values"]))

    def compute(self) -> Json:
        scores = super().compute()
        return ({"knn_accuracy": scores["accuracy"]} if self.metric.counts[0] else {}) | {"samples": scores["samples"]}
