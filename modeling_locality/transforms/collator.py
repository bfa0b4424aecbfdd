"""What `LocalityTrainer` asks of a task's collator, and of the scorer that it names."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from transformers import PreTrainedModel

from ..core.errors import UserError
from ..data.decoding.photos import Intensity, as_rgb_tensor
from ..models import LocalityImageProcessor

if TYPE_CHECKING:
    from ..metrics.scorer import Scorer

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
    def scorer(self, model: PreTrainedModel) -> "Scorer":
        """Return a fresh scorer for one evaluation of `model`."""
