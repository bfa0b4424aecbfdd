"""The base class of each task's scorer, and accuracy."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from .image_log import ImageLog
from .review import Review


class Metric(Protocol):
    counts: Tensor

    def compute(self) -> dict[str, Any]: ...


class Accuracy:
    def __init__(self) -> None:
        self.counts = torch.zeros(3, dtype=torch.long)  # images, top-1 hits, top-5 hits

    def add(self, logits: Tensor, labels: Tensor, is_right: Tensor | None = None) -> list[bool]:
        """Count a batch, and return whether each image was classified correctly: by `is_right`, or else by top-1."""
        hits = logits.topk(min(5, logits.shape[1])).indices.cpu() == labels[:, None].cpu()
        if is_right is None:
            is_right = hits[:, 0]
        self.counts += torch.tensor([len(hits), int(is_right.sum()), int(hits.sum())])
        return is_right.tolist()

    def compute(self) -> dict[str, Any]:
        images, top1, top5 = self.counts.tolist()
        return {"accuracy": top1 / max(images, 1), "top5_accuracy": top5 / max(images, 1)}


class Scorer(ABC):
    """Accumulates a metric and the mean loss. Summing `tensors` over processes gives the exact joint result."""

    metric: Metric

    def __init__(self) -> None:
        self.totals = np.zeros(3)  # the number of images, the summed loss, and the number of terms in that sum
        self.log = ImageLog()

    @property
    def tensors(self) -> list[Tensor]:
        return [torch.from_numpy(self.totals), self.metric.counts]

    @abstractmethod
    def add(self, model: PreTrainedModel, batch: Any) -> None:
        """Run the model on a batch from the collator's `scoring_batch`, and count the result."""

    def count(self, images: int, loss: Tensor | float = 0.0, terms: int = 0) -> None:
        """Count some images, whose `loss` is a mean over `terms` images or pixels."""
        self.totals += (images, float(loss) * terms, terms)

    def compute(self) -> dict[str, Any]:
        images, summed_loss, terms = self.totals.tolist()
        loss = {"loss": summed_loss / terms} if terms else {}
        return loss | self.metric.compute() | {"samples": int(images)}

    def review(self, config: PreTrainedConfig, results: dict[str, Any]) -> Review | None:
        """Return the details behind the `results` of `compute` for the report, or None if the task has none."""
        return None
