"""Scoring a classifier. The Trainer and `evaluate` both use this."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ...backbones.spec import label_names
from ...core.devices import to_model
from ...core.errors import UserError
from ...core.storage import Json
from ...metrics.intervals import hit_counts, score_interval
from ...metrics.review import Review
from ...metrics.scorer import Accuracy, Scorer
from ...models.image_processing_locality import LocalityImageProcessor
from ...models.losses import classification_loss
from ...transforms.processors import as_photo


def is_regressor(config: PreTrainedConfig) -> bool:
    return config.problem_type == "regression" or (config.problem_type is None and config.num_labels == 1)


class ClassificationScorer(Scorer):
    metric: Accuracy

    def __init__(self, processor: LocalityImageProcessor | None = None) -> None:
        super().__init__()
        self.metric, self.processor = Accuracy(), processor

    def add(self, model: PreTrainedModel, batch: Mapping[str, Any]) -> None:
        if "labels" not in batch:
            raise UserError("The evaluation rows have no `label`.")
        logits = model(pixel_values=to_model(batch["pixel_values"], model)).logits
        labels = batch["labels"].to(logits.device)
        if is_regressor(model.config):
            raise UserError("A regression model has no accuracy. Under a Trainer, give it `compute_metrics`.")
        ids = labels.argmax(1) if labels.ndim == 2 else labels
        self.metric.add(logits, ids)
        self._log(batch, logits.float().softmax(1).cpu(), ids.tolist())
        if labels.ndim == 1 and model.config.problem_type == "multi_label_classification":
            labels = F.one_hot(labels, logits.shape[1])
        self.count(len(labels), classification_loss(logits, labels, model.config.problem_type), len(labels))

    def _log(self, batch: Mapping[str, Any], probabilities: Tensor, truths: list[int]) -> None:
        predictions = probabilities.topk(1).indices[:, 0].tolist()
        for index, (truth, prediction) in enumerate(zip(truths, predictions, strict=True)):
            name = batch["names"][index] if "names" in batch else None
            draw = partial(self._example, batch["pixel_values"][index], truth, prediction)
            [counts] = hit_counts([truth == prediction])
            self.log.add(name or str(len(self.log.scores)), float(probabilities[index, truth]), counts, draw)
            self.log.confusion[truth, prediction] += 1

    def _example(self, pixel_values: Tensor, truth: int, prediction: int) -> tuple[np.ndarray, int, int]:
        return as_photo(pixel_values, self.processor), truth, prediction

    def compute(self) -> Json:
        return super().compute() | {"accuracy_interval": score_interval(self.log.counts)}

    def review(self, config: PreTrainedConfig, results: Json) -> Review:
        totals: Counter[int] = Counter()
        for (truth, _), count in self.log.confusion.items():
            totals[truth] += count
        hits = self.log.confusion
        return Review(
            results=results,
            score="accuracy",
            class_names=label_names(config),
            class_title="Accuracy",
            class_scores=[hits[i, i] / totals[i] if totals[i] else None for i in range(config.num_labels)],
            unit="images",
            suspect_below=0.05,
            log=self.log,
        )
