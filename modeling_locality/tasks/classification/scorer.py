"""Scoring a classifier. The Trainer and `evaluate` both use this."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ...core.devices import to_model
from ...core.errors import UserError
from ...metrics.accuracy import Accuracy
from ...models.losses import classification_loss
from ...trainer.collator import Scorer


def is_regressor(config: PreTrainedConfig) -> bool:
    return config.problem_type == "regression" or (config.problem_type is None and config.num_labels == 1)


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
        if is_regressor(model.config):
            raise UserError("A regression model has no accuracy. Under a Trainer, give it `compute_metrics`.")
        self.metric.add(logits, labels.argmax(1) if labels.ndim == 2 else labels)
        if labels.ndim == 1 and model.config.problem_type == "multi_label_classification":
            labels = F.one_hot(labels, logits.shape[1])
        self.count(len(labels), classification_loss(logits, labels, model.config.problem_type), len(labels))
