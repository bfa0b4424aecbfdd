"""Training a segmenter with a balanced loss, and its head first."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...core.errors import UserError
from ...core.storage import Json
from ...data.rows import ImageRows
from ...models.losses import IGNORE, share_of_step
from ...trainer.trainer import LocalityTrainer
from .frozen_views import FrozenViews, HeadFirst
from .loss import LossOptions, balanced_loss

BACKBONE_WARMUP_STEPS = 30
LATER_HEAD_RATE = 0.25


class SegmentationTrainer(LocalityTrainer):
    def __init__(self, *args: Any, loss: LossOptions, weights: Tensor, head_first: HeadFirst, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loss, self._weights, self._head_first = loss, weights, head_first
        self._views: FrozenViews | None = None
        # The epoch that the head's stage left unread, and what is left of it.
        self._unread: Iterator | None = None
        self._rest: Iterator | None = None
        if not head_first.head_first_steps:
            return
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or not isinstance(self.train_dataset, ImageRows):
            raise UserError("A stream or a sharded model cannot keep frozen features. Give `--head_first_steps 0`.")
        self.args.ddp_find_unused_parameters = True
        if self._optimizer_options.head_learning_rate is not None:  # otherwise the head has no rate of its own
            self.add_callback(_SecondStageRates(self.model, head_first.head_first_steps))

    def get_batch_samples(self, batches: Iterator, *args: Any, **kwargs: Any) -> tuple[list, Tensor | int | None]:
        step, last = self.state.global_step, self._head_first.head_first_steps
        if step < last:
            if self._views is None:
                gb = self._head_first.feature_cache_gb
                self._views = FrozenViews(self.model, self.train_dataset, self.data_collator, self.args, gb)
            self._unread = batches
            with self.accelerator.autocast():
                return super().get_batch_samples(self._views.batches(step), *args, **kwargs)
        self._views = None
        if batches is self._unread:
            batches = self._rest = self._rest or self.rest_of_epoch()
        return super().get_batch_samples(batches, *args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: Json, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        if self._loss == LossOptions() or return_outputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        masks = self.model.pad(inputs["labels"], IGNORE)
        logits = model(**{name: inputs[name] for name in inputs if name != "labels"}, upsample_logits=False).logits
        loss = balanced_loss(logits, masks, self._weights, self._loss.dice_weight)
        if num_items_in_batch is None:
            return loss
        # The count is of all processes' pixels, and their gradients will be averaged.
        processes = self.args.world_size if self.args.average_tokens_across_devices else 1
        return share_of_step(loss, masks, num_items_in_batch.flatten()[0]) * processes


class _SecondStageRates(TrainerCallback):
    """When the backbone joins, it warms up by itself, and the head slows down, as it has few steps left to settle."""

    def __init__(self, model: nn.Module, first_step: int) -> None:
        self.first_step, self.head = first_step, set(model.segmentation_head.parameters())
        self._rates: list[tuple[Json, float]] = []

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step < self.first_step:
            return
        warmed = min((state.global_step + 1 - self.first_step) / BACKBONE_WARMUP_STEPS, 1)
        self._rates = [(group, group["lr"]) for group in kwargs["optimizer"].param_groups]
        for group, _ in self._rates:
            group["lr"] *= warmed if self.head.isdisjoint(group["params"]) else LATER_HEAD_RATE

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
