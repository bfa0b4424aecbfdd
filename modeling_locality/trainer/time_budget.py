"""Fitting a run into a number of minutes. The schedule and the intervals then follow the clock, not the steps."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from ..core.storage import Json

logger = logging.getLogger(__name__)

NO_STEP_LIMIT = 10**9
SCHEDULE_LENGTH = 10_000  # a scheduler is built for this many steps, and read at the share of the run that has passed


class TimeBudget(TrainerCallback, ExportableState):
    """Ends training when the time is up, or at `max_steps` or `max_epochs` if that comes first.

    `state.max_steps` holds the number of steps that the run is heading for, so that all that reads it keeps working.
    The seconds used are saved with each checkpoint. Starting again after a stop is not charged.

    Args:
        started: When the run began to load its data, by `time.monotonic`.
        agree: Returns the largest of a whole number over the processes.
    """

    def __init__(self, minutes: float, started: float, agree: Callable[[int], int], max_epochs: float | None) -> None:
        self.max_epochs = max_epochs
        self.seconds, self.started, self.agree = 60 * minutes, started, agree
        self.used = self.setup = self.progress = 0.0

    def state(self) -> Json:
        return {"args": {}, "attributes": {"used": self.used, "setup": self.setup, "progress": self.progress}}

    def timed(self, scheduler: LRScheduler, warmup_steps: float) -> LRScheduler:
        """Make a scheduler of `SCHEDULE_LENGTH` steps follow the clock. A warm-up in steps stays so."""
        if not isinstance(scheduler, LambdaLR):  # it watches a score
            return scheduler

        def by_the_clock(factor: Callable[[int], float]) -> Callable[[int], float]:
            warmed = max(warmup_steps, 1)
            return lambda step: factor(round(self.progress * SCHEDULE_LENGTH)) * min((step + 1) / warmed, 1)

        return LambdaLR(scheduler.optimizer, [by_the_clock(factor) for factor in scheduler.lr_lambdas])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.step_limit, loader = args.max_steps, kwargs["train_dataloader"]
        if self.max_epochs and args.max_steps == NO_STEP_LIMIT and has_length(loader):
            self.step_limit = math.ceil(self.max_epochs * math.ceil(len(loader) / args.gradient_accumulation_steps))
        state.compute_steps(args, NO_STEP_LIMIT)  # fractions are of the time, so they must never fall due by steps
        if state.global_step:
            saved = state.stateful_callbacks[type(self).__name__]["attributes"]
            self.used, self.setup, self.progress = saved["used"], saved["setup"], saved["progress"]
            self.started = time.monotonic() - self.used
            self._aim(state, state.global_step)
            control.should_training_stop = self.progress >= 1
        else:
            self.setup = self._elapsed()
            if self.setup > self.seconds / 2:
                logger.warning(
                    f"Reading the data and the model took {self.setup:.0f} of the {self.seconds:.0f} seconds."
                )

    def _elapsed(self) -> float:
        return self.agree(round(1000 * (time.monotonic() - self.started))) / 1000

    def _aim(self, state: TrainerState, steps: int) -> None:
        expected = math.ceil(steps / max(self.progress, 1e-6))
        state.max_steps = steps if self.progress >= 1 else max(expected, steps + 1)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.used, earlier, steps = self._elapsed(), self.progress, state.global_step + 1
        by_time = (self.used - self.setup) / (self.seconds - self.setup) if self.used < self.seconds else 1.0
        self.progress = min(max(by_time, steps / self.step_limit), 1.0)
        self._aim(state, steps)

        def is_due(strategy: str, interval: float) -> bool:
            return strategy == "steps" and 0 < interval < 1 and self.progress // interval > earlier // interval

        control.should_log |= is_due(args.logging_strategy, args.logging_steps)
        control.should_evaluate |= is_due(args.eval_strategy, args.eval_steps)
        control.should_save |= is_due(args.save_strategy, args.save_steps)
