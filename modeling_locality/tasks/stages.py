"""Training in two stages: first the head alone on the frozen backbone's features, and then the backbone too."""

import logging
import math
import timeit
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ..analysis.features.disk_cache import DiskCache
from ..core.devices import evaluating, to_model
from ..data.rows import ImageRows
from ..training.time_budget import NO_STEP_LIMIT, expected_steps
from .settings import RunOptions

logger = logging.getLogger(__name__)

BACKBONE_WARMUP_STEPS = 30
SECOND_STAGE_HEAD_RATE = 0.25  # the head is nearly trained by then, and has few steps left to recover from noise
_CACHED_EVAL_PHOTOS = 50


@dataclass
class Views(ABC):
    """The training photos with their features, from which a task makes the first stage's batches."""

    model: PreTrainedModel
    args: TrainingArguments
    rows: ImageRows

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Run the model without gradients, in the run's precision."""
        dtype = torch.float16 if self.args.fp16 else torch.bfloat16
        with evaluating(self.model), torch.autocast(self.args.device.type, dtype, self.args.fp16 or self.args.bf16):
            yield

    def compute_features(self, pixel_values: Tensor) -> list[Tensor]:
        """Run the backbone, and return the (batch, rows, columns, width) maps that the head reads."""
        with self.predicting():
            return [maps.permute(0, 2, 3, 1) for maps in self.model.head_inputs(to_model(pixel_values, self.model))]

    @cached_property
    def cache(self) -> DiskCache:
        """`compute_features`, remembered on the disk. It is right only while the backbone is frozen."""
        variant = (type(self.model).__name__, self.args.fp16, self.args.bf16, self.args.tf32)
        return DiskCache(self.model.base_model, self.compute_features, variant)

    def feature_maps(self, features: list[Tensor]) -> list[Tensor]:
        """Return features as the model's `feature_maps` argument, which takes the place of its backbone."""
        return [to_model(maps, self.model).permute(0, 3, 1, 2) for maps in features]

    def grow(self, step: int, num_steps: int) -> None:
        """Compute the features that are due by this step of the run, unless all were computed before it."""
        return

    @abstractmethod
    def num_photos_at(self, step: int) -> int:
        """Return how many different photos all processes together hold at this step."""

    @abstractmethod
    def head_batch(self, rng: np.random.Generator) -> dict[str, Any]:
        """Return a batch with `feature_maps`."""

    def backbone_batch(self, rng: np.random.Generator, step: int, num_steps: int) -> dict[str, Any] | None:
        """Return a batch for the second stage, or None to leave that stage to the data loader."""
        return None

    @abstractmethod
    def clear(self) -> None:
        """Free the features."""


class Stages(TrainerCallback, ExportableState):  # checkpoints store its state under this name
    """Trains the head alone on `views` for `head_steps`, and then fine-tunes the backbone with it.

    Fine-tuning the backbone only briefly lowers the score. So under a time budget the second stage starts only if
    half of the time is left, and otherwise the first goes on to the end.
    """

    def __init__(self, views: Views, head_steps: int) -> None:
        self.views = views
        self.head_steps = head_steps
        self.backbone_parameters = set(views.model.base_model.parameters())
        self.backbone_is_trainable = any(parameter.requires_grad for parameter in self.backbone_parameters)
        self.backbone_joins = self.backbone_is_trainable
        self._num_scored = 0

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"backbone_joins": self.backbone_joins}}

    def trains_head_alone(self, step: int) -> bool:
        return step < self.head_steps or not self.backbone_joins

    def _batches(self, args: TrainingArguments, state: TrainerState) -> Iterator[dict[str, Any]]:
        """Yield the batches that the Trainer's loader passes on in place of its own."""
        generators = _step_generators(args, state)
        while self.trains_head_alone(state.global_step):
            self.views.grow(state.global_step, expected_steps(state))
            yield self.views.head_batch(next(generators))
        logger.info("The backbone now trains too.")
        self._end_first_stage()
        while batch := self.views.backbone_batch(next(generators), state.global_step, expected_steps(state)):
            yield batch

    def _score_from_cache(self, model: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
        """A forward pre-hook that runs the frozen backbone only once on each evaluation photo."""
        if model.training or "feature_maps" in kwargs or self._num_scored >= _CACHED_EVAL_PHOTOS:
            return None
        self._num_scored += len(kwargs["pixel_values"])
        features = self.views.cache(kwargs["pixel_values"], torch.float32)
        return args, kwargs | {"feature_maps": self.views.feature_maps(features)}

    def _end_first_stage(self) -> None:
        self._hook.remove()
        self.views.clear()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._hook = self.views.model.register_forward_pre_hook(self._score_from_cache, with_kwargs=True)
        if state.global_step:
            self.backbone_joins = state.stateful_callbacks["Stages"]["attributes"]["backbone_joins"]
        if self.trains_head_alone(state.global_step) and 0 < state.global_step < expected_steps(state):
            logger.info("Computing the cached features again, to resume.")  # here, it is not charged to a time budget
            self.views.grow(state.global_step - 1, expected_steps(state))
        kwargs["train_dataloader"].ready_batches = self._batches(args, state)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        steps_done = state.global_step + 1
        if steps_done == self.head_steps and args.max_steps == NO_STEP_LIMIT:
            self.backbone_joins &= expected_steps(state) >= 2 * self.head_steps
        groups = kwargs["optimizer"].param_groups
        self._scheduled_rates = [group["lr"] for group in groups]
        if self.trains_head_alone(state.global_step):
            return
        warmed = min((steps_done - self.head_steps) / BACKBONE_WARMUP_STEPS, 1)
        for group in groups:
            is_head = self.backbone_parameters.isdisjoint(group["params"])
            group["lr"] *= SECOND_STAGE_HEAD_RATE if is_head else warmed

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group, rate in zip(kwargs["optimizer"].param_groups, self._scheduled_rates, strict=True):
            group["lr"] = rate
        self._num_scored = 0

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._end_first_stage()
        if self.backbone_is_trainable and self.trains_head_alone(state.global_step - 1):
            logger.warning(
                "Only the head was trained, which scores best in a run this short. For the backbone, LoRA or the "
                f"Gaussian bias to train, run longer or give fewer `--head_first_steps` than {self.head_steps}."
            )

    def count_used_photos(self, state: TrainerState) -> int:
        """Return how many training photos the finished run has used. The second stage draws from all of them."""
        if self.trains_head_alone(state.global_step - 1):
            return self.views.num_photos_at(state.global_step - 1)
        return len(self.views.rows)


@dataclass
class UnreachedOptions(TrainerCallback):
    """Warns before the first step if options are given for a second stage that the run is too short to reach."""

    stages: Stages
    run: RunOptions

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_given = {
            "LoRA": self.run.trainable == "lora",
            "`trainable_blocks`": self.run.trainable_blocks,
            "the Gaussian bias": self.stages.views.model.config.use_gaussian_bias,
        }
        names = [name for name in is_given if is_given[name]]
        if not names or not self.stages.backbone_is_trainable or state.global_step:
            return
        head_steps = self.stages.head_steps
        if state.max_steps <= head_steps:
            need = f"over {head_steps} steps"
        elif self.run.max_minutes:
            steps = 2 * head_steps if args.max_steps == NO_STEP_LIMIT else head_steps
            minutes = steps * self._seconds_per_step() / 60
            if minutes < self.run.max_minutes:
                return
            need = f"at least {math.ceil(minutes)} minutes here"
        else:
            return
        logger.warning(
            f"This run will not get to the backbone, and so not to {' or '.join(names)}. That needs "
            f"{need}. Run longer, or give fewer `--head_first_steps` than {head_steps}."
        )

    def _seconds_per_step(self) -> float:
        """Time the head's forward pass. The backward pass takes about twice as long again."""
        views = self.stages.views
        views.grow(0, NO_STEP_LIMIT)
        batch = views.head_batch(np.random.default_rng(0))
        pixel_values = to_model(batch["pixel_values"], views.model)

        def forward() -> float:
            return views.model(pixel_values, feature_maps=batch["feature_maps"]).logits.sum().item()

        with views.predicting():
            return 3 * min(timeit.repeat(forward, number=1, repeat=3))


def _step_generators(args: TrainingArguments, state: TrainerState) -> Iterator[np.random.Generator]:
    """Yield the current step's random generator. With gradient accumulation, a step's batches share one."""
    while True:
        step = state.global_step
        rng = np.random.default_rng([args.seed, args.process_index, step])
        while state.global_step == step:
            yield rng
