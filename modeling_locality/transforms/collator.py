"""The base class of our collators, and how a Trainer gets training or evaluation batches from one."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import to_pil_image
from transformers import BaseImageProcessor

from ..core.compat import calling_objects, replaced
from ..core.errors import UserError
from ..models import IGNORE, LocalityImageProcessor, SegmentationModel, share_of_step
from .photos import Intensity, as_rgb_tensor
from .processors import from_transformers_processor, mean_and_std, read_processor

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger(__name__)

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


def model_processor(model: nn.Module) -> BaseImageProcessor | None:
    """Return the preprocessing that a model carries, or else the one that is stored with its checkpoint."""
    location = getattr(getattr(model, "config", None), "name_or_path", "")
    processor = getattr(model, "image_processor", None) or read_processor(location)
    if processor is None and location:
        logger.warning(f"{location} has no image processor, so the collator uses ImageNet's mean and std.")
    return processor


class TaskCollator(ABC):
    """A collator that makes both training and evaluation batches."""

    processor: LocalityImageProcessor
    stock_processor: BaseImageProcessor | None = None  # what `processor` was made from, for a model that is not ours
    scores_one_by_one = False  # whether evaluation takes one row at a time, because rows keep their own sizes
    training_flags: Mapping[str, bool] = {}  # for our models' forward pass in a training step, which needs only a loss

    def __call__(self, rows: RowBatch) -> dict[str, Tensor]:
        """Collate without knowing what for. Rows that hold `pixel_values` are only stacked, and others are augmented.

        An augmented batch has the key `is_augmented`, for which our models refuse it in evaluation mode.
        """
        if "pixel_values" in rows[0]:
            return self.evaluation_batch(rows)
        for caller in calling_objects():
            attributes = getattr(caller, "__dict__", {})
            is_trainer = attributes.get("data_collator") is self and "model_wrapped" in attributes
            if is_trainer and not hasattr(caller, "collates_by_split"):
                self._require_safe_without_attach(attributes["model"], attributes["processing_class"])
        return self.training_batch(rows) | {"is_augmented": torch.ones(len(rows), dtype=torch.bool)}

    def _require_safe_without_attach(self, model: nn.Module, trainers_processor: Any) -> None:
        advice = "Add `collator.attach(trainer)` before you train. Without it, this model would be"
        if not _takes_the_mark(model):
            raise UserError(f"{advice} evaluated on augmented batches, and may train as multi-label.")
        saved = trainers_processor or getattr(model, "image_processor", None)
        if saved is not None:
            colors = [torch.cat(mean_and_std(from_transformers_processor(each))) for each in (saved, self.processor)]
            if not torch.allclose(colors[0], colors[1]):
                raise UserError(f"{advice} trained with one mean and std, and saved with another.")

    @abstractmethod
    def training_batch(self, rows: RowBatch) -> dict[str, Tensor]:
        """Return an augmented batch."""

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
        prepared["pixel_values"] = self.pixel_values(row)
        return prepared

    def pixel_values(self, row: Mapping[str, Any]) -> Tensor:
        """Return a row's `image` as the processor that is saved with the model prepares it."""
        image = row_image(row, self.processor)
        if self.stock_processor is None:
            return self.processor(image, return_tensors="pt").pixel_values[0]
        return self.stock_processor(images=to_pil_image(image), return_tensors="pt").pixel_values[0]

    def scoring_batch(self, rows: RowBatch) -> Any:
        """Return the batch that the scorer takes."""
        return self.evaluation_batch(rows)

    def attach(self, trainer: "Trainer") -> None:
        """Make this the collator of a stock Trainer, which then augments training batches and no others.

        A Trainer has one collator for training, evaluation and prediction, and does not tell it which it is doing.
        This wraps the methods of this one `trainer` that build its data loaders and count its labels. A collator
        without an `image_processor` takes the Trainer's, or else the model's. The one in use is saved with the model.
        """
        trainer.data_collator = self
        self.configure(trainer)
        if getattr(trainer, "collates_by_split", False):
            return
        trainer.collates_by_split = True
        trainer.get_train_dataloader = collating(trainer, training=True)(trainer.get_train_dataloader)
        trainer.get_eval_dataloader = collating(trainer, training=False)(trainer.get_eval_dataloader)
        trainer.get_test_dataloader = collating(trainer, training=False)(trainer.get_test_dataloader)
        get_samples = trainer.get_batch_samples
        trainer.get_batch_samples = lambda batches, *args: get_samples(countable(trainer, batches), *args)

    def configure(self, trainer: "Trainer") -> None:
        """Check that a Trainer suits this collator, and give it the image processor to save with the model."""
        if trainer.args.label_smoothing_factor:
            raise UserError("Give `label_smoothing_factor` to the collator; the Trainer's fails on soft labels.")
        given = self.choose_processor(trainer)
        carriers = [module for module in trainer.model.modules() if hasattr(type(module), "image_processor")]
        for model in carriers:
            model.image_processor = self.processor
        # Any other model keeps a processor of transformers' own, which loads without our code.
        self.stock_processor = None if carriers or given is self.processor else given
        trainer.processing_class = self.stock_processor or self.processor
        trainer.callback_handler.processing_class = trainer.processing_class

    def choose_processor(self, trainer: "Trainer") -> BaseImageProcessor | None:
        """Set `processor` for this Trainer. If it is an exact copy of another library's processor, return that one."""
        return None


def _takes_the_mark(model: nn.Module) -> bool:
    return any("is_augmented" in inspect.signature(module.forward).parameters for module in model.modules())


def has_users_loss(trainer: "Trainer") -> bool:
    """Say whether the user's own code computes the loss, as a `compute_loss_func` or in a subclass of the Trainer."""
    functions = filter(None, [trainer.compute_loss, trainer.compute_loss_func])
    packages = {function.__module__.partition(".")[0] for function in functions}
    return not packages <= {"transformers", "modeling_locality"}


def countable(trainer: "Trainer", batches: Iterable[Any]) -> Iterator[Any]:
    """Yield batches whose masks are -100 wherever our segmenter ignores them. The Trainer counts any other value."""
    model = next((module for module in trainer.model.modules() if isinstance(module, SegmentationModel)), None)
    for batch in batches:
        if model is not None and "labels" in batch and not has_users_loss(trainer):
            labels = batch["labels"].long()
            batch = {**batch, "labels": labels.masked_fill(labels == model.config.semantic_loss_ignore_index, IGNORE)}
        yield batch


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
