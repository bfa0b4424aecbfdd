"""The base class of our collators, and how a Trainer gets training or evaluation batches from one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.compat import replaced
from ..core.errors import UserError
from ..models import LocalityImageProcessor, share_of_step
from .photos import Intensity, as_rgb_tensor

if TYPE_CHECKING:
    from transformers import Trainer

RowBatch = Sequence[Mapping[str, Any]]


def row_image(row: Mapping[str, Any], processor: LocalityImageProcessor) -> Tensor:
    """Return a row's `image` as a (3, height, width) uint8 tensor."""
    if "image" not in row:
        raise UserError(
            f"A row needs an `image` or `pixel_values`; got the keys {list(row)}. Rename the column. The stock "
            "Trainer drops it unless you call `collator.attach(trainer)` or set `remove_unused_columns=False`."
        )
    return as_rgb_tensor(row["image"], intensity=Intensity.of(processor))


def stack_column(rows: RowBatch, key: str) -> Tensor:
    return torch.stack([torch.as_tensor(row[key]) for row in rows])


def stack_labels(rows: RowBatch) -> Tensor | None:
    return next((stack_column(rows, key) for key in ("label", "labels") if key in rows[0]), None)


def weigh_for_step(loss: Tensor, labels: Tensor, num_items_in_batch: Tensor | None) -> Tensor:
    """Weigh a batch's mean loss in a `compute_loss_func`, so that a step's batches sum to the mean over the step."""
    if num_items_in_batch is None:
        return loss
    # With `DataParallel` the count comes once per GPU. Its sum cancels the factor that the Trainer then applies.
    return share_of_step(loss, labels, num_items_in_batch.sum())


class TaskCollator(ABC):
    """A collator that makes both training and evaluation batches."""

    processor: LocalityImageProcessor
    scores_one_by_one = False  # whether evaluation takes one row at a time, because rows keep their own sizes
    training_flags: Mapping[str, bool] = {}  # for our models' forward pass in a training step, which needs only a loss

    @abstractmethod
    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return an augmented batch."""

    def training_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return an augmented batch of rows that are known to be for training, even if they hold `pixel_values`."""
        return self([{**row, "is_training": True} for row in rows])

    def evaluation_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return a batch without augmentation: the processor's `pixel_values`, and the labels as they are."""
        batch = {"pixel_values": stack_column([self.preprocessed(row) for row in rows], "pixel_values")}
        labels = stack_labels(rows)
        if labels is not None:
            batch["labels"] = labels
        return batch

    def preprocessed(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return an evaluation row with `pixel_values` for its `image`, so that no batch of large photos is held."""
        if "pixel_values" in row or self.scores_one_by_one:
            return row
        prepared = {key: value for key, value in row.items() if key != "image"}
        prepared["pixel_values"] = self.processor(row_image(row, self.processor), return_tensors="pt").pixel_values[0]
        return prepared

    def scoring_batch(self, rows: RowBatch) -> Any:
        """Return the batch that the scorer takes."""
        return self.evaluation_batch(rows)

    def attach(self, trainer: "Trainer") -> None:
        """Make this the collator of a stock Trainer, which then augments training batches and no others.

        A Trainer has one collator for training, evaluation and prediction, and does not tell it which it is doing.
        This wraps the three methods of this one `trainer` that build its data loaders.
        """
        trainer.data_collator = self
        self.configure(trainer)
        if getattr(trainer, "collates_by_split", False):
            return
        trainer.collates_by_split = True
        trainer.get_train_dataloader = collating(trainer, training=True)(trainer.get_train_dataloader)
        trainer.get_eval_dataloader = collating(trainer, training=False)(trainer.get_eval_dataloader)
        trainer.get_test_dataloader = collating(trainer, training=False)(trainer.get_test_dataloader)

    def configure(self, trainer: "Trainer") -> None:
        """Check that a Trainer suits this collator, and give it the image processor to save with the model."""
        if trainer.args.label_smoothing_factor:
            raise UserError("Give `label_smoothing_factor` to the collator; the Trainer's fails on soft labels.")
        if trainer.processing_class is None:
            trainer.processing_class = self.processor
            trainer.callback_handler.processing_class = self.processor


@contextmanager
def collating(trainer: "Trainer", training: bool) -> Iterator[None]:
    """Make the data loaders that `trainer` builds in this block collate for training, or else for evaluation."""
    collator = trainer.data_collator
    if not isinstance(collator, TaskCollator):
        yield
        return
    collate = collator.training_batch if training else collator.evaluation_batch
    # The Trainer would remove the `image` column, because the model has no argument of that name.
    with replaced(trainer, "data_collator", collate), replaced(trainer.args, "remove_unused_columns", False):
        yield
