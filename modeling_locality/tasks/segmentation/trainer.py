"""Training a segmenter with a balanced loss, and its head first."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ...core.errors import UserError
from ...core.storage import Json
from ...data.rows import ImageRows
from ...models.losses import IGNORE, share_of_step
from ...trainer.trainer import LocalityTrainer
from .frozen_views import FrozenViews, HeadFirst
from .loss import LossOptions, balanced_loss
from .stages import Stages

logger = logging.getLogger(__name__)


class SegmentationTrainer(LocalityTrainer):
    def __init__(self, *, loss: LossOptions, weights: Tensor, head_first: HeadFirst, **kwargs: Any) -> None:
        if head_first.head_first_steps:
            kwargs["args"].ddp_find_unused_parameters = True
        super().__init__(**kwargs)
        self._loss, self._weights, self._head_first = loss, weights, head_first
        self._stages: Stages | None = None
        self._views: FrozenViews | None = None
        self._rest_of: dict[Iterator, Iterator] = {}  # the epoch in which the backbone joined, and what it has left
        if not head_first.head_first_steps:
            return
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or not isinstance(self.train_dataset, ImageRows):
            raise UserError("A stream or a sharded model cannot keep frozen features. Give `--head_first_steps 0`.")
        self._stages = Stages(self.model, head_first.head_first_steps)
        self.add_callback(self._stages)

    def floating_point_ops(self, inputs: Json) -> int:
        """The Trainer's estimate is for the whole model, and walks all its parameters at every step."""
        return 0 if "feature_maps" in inputs else super().floating_point_ops(inputs)

    def _frozen_views(self, step: int) -> FrozenViews:
        if self._views is None:
            gb, start = self._head_first.feature_cache_gb, time.monotonic()
            self._views = FrozenViews(self.model, self.train_dataset, self.data_collator, self.args, gb)
            if step:
                logger.info("Computing the frozen features again, to resume.")
                self._views.grow(step - 1)
                if self._budget is not None:
                    self._budget.started += time.monotonic() - start
        return self._views

    def get_batch_samples(self, batches: Iterator, *args: Any, **kwargs: Any) -> tuple[list, Tensor | int | None]:
        step = self.state.global_step
        if self._stages and self._stages.is_head_alone(step):
            with self.accelerator.autocast():
                return super().get_batch_samples(self._frozen_views(step).batches(step), *args, **kwargs)
        if self._views is not None:
            self._views, self._rest_of = None, {batches: self.rest_of_epoch()}
        return super().get_batch_samples(self._rest_of.get(batches, batches), *args, **kwargs)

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
