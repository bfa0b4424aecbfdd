"""What `LocalityTrainer` asks of a task's collator, and of the scorer that it names."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.errors import UserError
from ..core.storage import Json
from ..data.decoding.photos import Intensity, as_rgb_tensor
from ..metrics.image_log import ImageLog
from ..models import LocalityImageProcessor
from ..reports.review import Review

RowBatch = Sequence[Mapping[str, Any]]


def row_image(row: Mapping[str, Any], processor: LocalityImageProcessor) -> Tensor:
    if "image" not in row:
        raise UserError(
            f"A row needs an `image` or `pixel_values`; got the keys {list(row)}. Rename the column, and with the "
            "stock Trainer set `remove_unused_columns=False`."
        )
    return as_rgb_tensor(row["image"], intensity=Intensity.of(processor))


def with_pixel_values(row: Mapping[str, Any], processor: LocalityImageProcessor) -> Mapping[str, Any]:
    """Return the row with the processor's `pixel_values` in place of its `image`."""
    if "pixel_values" in row:
        return row
    pixel_values = processor(row_image(row, processor), return_tensors="pt").pixel_values[0]
    return {key: value for key, value in row.items() if key != "image"} | {"pixel_values": pixel_values}


class Metric(Protocol):
    counts: Tensor

    def compute(self) -> Json: ...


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

    def review(self, config: PreTrainedConfig, results: Json) -> Review | None:
        """Return what a report shows of the scores that `compute` gave, if there is more than their values."""
        return None


class TaskCollator(ABC):
    """A collator whose randomness follows each row's `sample_seed`, and that knows how its task is evaluated."""

    processor: LocalityImageProcessor
    scores_one_by_one: ClassVar[bool] = False  # rows keep their own sizes, so a batch would only take memory
    training_flags: ClassVar[Mapping[str, bool]] = {}  # for our models' forward pass, when only the loss is wanted

    @abstractmethod
    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return an augmented batch for training."""

    @abstractmethod
    def evaluation_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return the model's inputs with nothing random."""

    def shrunk(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a row that evaluates the same and may be smaller, so that no batch of full-size photos is held."""
        return row

    def scoring_batch(self, rows: RowBatch) -> Any:
        """Return what the scorer takes."""
        return self.evaluation_batch(rows)

    @abstractmethod
    def scorer(self, model: PreTrainedModel) -> Scorer:
        """Return a fresh scorer for one evaluation of `model`."""
