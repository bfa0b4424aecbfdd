"""When the backbone joins the head in training, and at what rates."""

import logging
from typing import Any

from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ...core.storage import Json
from ...trainer.time_budget import NO_STEP_LIMIT

logger = logging.getLogger(__name__)

BACKBONE_WARMUP_STEPS = 30
LATER_HEAD_RATE = 0.25


class Stages(TrainerCallback, ExportableState):
    """The head trains alone for `head_steps`. A backbone that is frozen, or short of time, leaves it alone for good.

    A short second stage scores worse than none, so under a time budget the backbone needs half of the time left. It
    then warms up by itself, and the head slows down, as it has few steps left to settle in.
    """

    def __init__(self, model: PreTrainedModel, head_steps: int) -> None:
        self.head_steps, self.head = head_steps, set(model.segmentation_head.parameters())
        self.is_trainable = any(parameter.requires_grad for parameter in model.base_model.parameters())
        self.backbone_joins = self.is_trainable
        self._rates: list[tuple[Json, float]] = []

    def state(self) -> Json:
        return {"args": {}, "attributes": {"backbone_joins": self.backbone_joins}}

    def is_head_alone(self, step: int) -> bool:
        return step < self.head_steps or not self.backbone_joins

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step:
            self.backbone_joins = state.stateful_callbacks[type(self).__name__]["attributes"]["backbone_joins"]

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Under a time budget, `state.max_steps` is the present step over the share of the time that is gone.
        if state.global_step + 1 == self.head_steps and args.max_steps == NO_STEP_LIMIT:
            self.backbone_joins &= state.max_steps >= 2 * self.head_steps
        if self.is_head_alone(state.global_step):
            return
        if state.global_step == self.head_steps:
            logger.info("The backbone now trains too.")
        warmed = min((state.global_step + 1 - self.head_steps) / BACKBONE_WARMUP_STEPS, 1)
        self._rates = [(group, group["lr"]) for group in kwargs["optimizer"].param_groups]
        for group, _ in self._rates:
            group["lr"] *= LATER_HEAD_RATE if self.head.issuperset(group["params"]) else warmed

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.is_trainable and self.is_head_alone(state.global_step - 1):
            logger.warning(
                "Only the head was trained, which scores best in a run this short. For the backbone, LoRA or the "
                f"Gaussian bias to train, run longer or give fewer `--head_first_steps` than {self.head_steps}."
            )

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
