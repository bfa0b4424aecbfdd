"""Scores a classifier, for the Trainer and for `evaluate`."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ...backbones.spec import label_names
from ...core.devices import to_model
from ...core.errors import UserError
from ...metrics.image_log import Thumbnail
from ...metrics.intervals import hit_counts, score_interval
from ...metrics.review import Review
from ...metrics.scorer import Accuracy, Scorer
from ...models import LocalityImageProcessor, classification_loss
from ...transforms.processors import as_photo


def is_regressor(config: PreTrainedConfig) -> bool:
    return config.problem_type == "regression" or (config.problem_type is None and config.num_labels == 1)


class ClassificationScorer(Scorer):
    """Scores by top-1 accuracy. A multi-label image counts as right only if all of its labels are."""

    metric: Accuracy

    def __init__(self, processor: LocalityImageProcessor | None = None) -> None:
        super().__init__()
        self.metric = Accuracy()
        self.processor = processor

    def add(self, model: PreTrainedModel, batch: Mapping[str, Any]) -> None:
        if "labels" not in batch:
            raise UserError("The evaluation rows have no `label`.")
        logits = model(pixel_values=to_model(batch["pixel_values"], model)).logits
        labels = batch["labels"].to(logits.device)
        if is_regressor(model.config):
            raise UserError("A regression model has no accuracy.")
        ids = labels.flatten()
        is_right = None
        if labels.shape == logits.shape:  # Of several true classes, the likeliest stands for the image.
            ids = logits.masked_fill(labels < labels.amax(1, keepdim=True), -torch.inf).argmax(1)
            if model.config.problem_type == "multi_label_classification":
                is_right = ((logits > 0) == (labels >= 0.5)).all(1)
        counts = hit_counts(self.metric.add(logits, ids, is_right))
        probabilities = logits.float().softmax(1).cpu()
        predictions = probabilities.topk(1).indices[:, 0].tolist()
        names = batch.get("names", [None] * len(ids))
        for index, (truth, prediction) in enumerate(zip(ids.tolist(), predictions, strict=True)):
            probability = float(probabilities[index, truth])
            caption = (
                f"labelled “{model.config.id2label.get(truth)}” (probability {probability:.0%}), "
                f"predicted “{model.config.id2label[prediction]}”"
            )
            thumbnail = partial(self._thumbnail, caption, batch["pixel_values"][index], (truth, prediction))
            self.log.add(names[index] or str(len(self.log.scores)), probability, counts[index], thumbnail)
            self.log.confusion[truth, prediction] += 1
        if labels.ndim == 1 and model.config.problem_type == "multi_label_classification":
            labels = F.one_hot(labels, logits.shape[1])
        self.count(len(labels), classification_loss(logits, labels, model.config.problem_type), len(labels))

    def _thumbnail(self, caption: str, pixel_values: Tensor, classes: tuple[int, int]) -> Thumbnail:
        return Thumbnail(caption, as_photo(pixel_values, self.processor), classes=classes)

    def compute(self) -> dict[str, Any]:
        return super().compute() | {"accuracy_interval": score_interval(self.log.counts)}

    def review(self, config: PreTrainedConfig, results: dict[str, Any]) -> Review:
        totals: Counter[int] = Counter()
        for (truth, _), count in self.log.confusion.items():
            totals[truth] += count
        accuracies = {index: self.log.confusion[index, index] / total for index, total in totals.items()}
        return Review(
            results=results,
            score="accuracy",
            class_names=label_names(config),
            class_title="Accuracy",
            class_scores=[accuracies.get(index) for index in range(config.num_labels)],
            unit="images",
            suspect_below=0.05,
            log=self.log,
            guess=totals.most_common(1)[0][0],
        )
