"""The base class of each task's scorer."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.storage import Json
from .image_log import ImageLog
from .review import Review


class Metric(Protocol):
    counts: Tensor

    def compute(self) -> Json: ...


class Accuracy:
    def __init__(self) -> None:
        self.counts = torch.zeros(3, dtype=torch.long)  # images, top-1 hits, top-5 hits

    def add(self, logits: Tensor, labels: Tensor) -> list[bool]:
        """Count some images, and return which of them are right."""
        hits = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None].to(logits.device)).cpu()
        self.counts += torch.tensor([len(hits), int(hits[:, 0].sum()), int(hits.sum())])
        return hits[:, 0].tolist()

    def compute(self) -> dict[str, Any]:
        images, top1, top5 = self.counts.tolist()
        return {"accuracy": top1 / max(images, 1), "top5_accuracy": top5 / max(images, 1)}


class Scorer(ABC):
    """A metric's counts, and totals for the mean loss. Summing `tensors` over processes gives the exact whole."""

    metric: Metric

    def __init__(self) -> None:
        self.totals = np.zeros(3)  # images, summed loss, how many terms that sum has
        self.log = ImageLog()

    @property
    def tensors(self) -> list[Tensor]:
        return [torch.from_numpy(self.totals), self.metric.counts]

    @abstractmethod
    def add(self, model: PreTrainedModel, batch: Any) -> None:
        """Score what the collator's `scoring_batch` gave."""

    def count(self, images: int, loss: Tensor | float = 0.0, terms: int = 0) -> None:
        """Count some images, whose `loss` is a mean over `terms`."""
        self.totals += (images, float(loss) * terms, terms)

    def compute(self) -> Json:
        images, loss, terms = self.totals.tolist()
        return ({"loss": loss / terms} if terms else {}) | self.metric.compute() | {"samples": int(images)}

    def review(self, config: PreTrainedConfig, results: Json) -> "Review | None":
        """Return what a report shows of the scores that `compute` gave, if there is more than their values."""
        return None
