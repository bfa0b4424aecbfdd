"""Scoring a classifier. The Trainer and `evaluate` both use this."""

from collections.abc import Mapping

from torch import Tensor
from transformers import PreTrainedModel

from ...core.devices import to_model
from ...core.errors import UserError
from ...metrics.accuracy import Accuracy
from ...models.losses import cross_entropy
from ...trainer.collator import Scorer


class ClassificationScorer(Scorer):
    metric: Accuracy

    def __init__(self) -> None:
        super().__init__()
        self.metric = Accuracy()

    def add(self, model: PreTrainedModel, batch: Mapping[str, Tensor]) -> None:
        if "labels" not in batch:
            raise UserError("The evaluation rows have no `label`.")
        logits = model(pixel_values=to_model(batch["pixel_values"], model)).logits
        labels = batch["labels"].to(logits.device)
        self.metric.add(logits, labels.argmax(1) if labels.ndim == 2 else labels)
        self.count(len(labels), cross_entropy(logits, labels), len(labels))
