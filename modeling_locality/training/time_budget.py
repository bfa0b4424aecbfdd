"""Fitting a run into a number of minutes. The learning rate and the intervals then follow the clock, not the steps."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, TypeVar

from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from .parallel import max_over_processes, steps_between_checks

logger = logging.getLogger(__name__)

T = TypeVar("T")

NO_STEP_LIMIT = 10**9  # the `max_steps` of a run that only the clock ends
SCHEDULE_LENGTH = 10_000  # the scheduler is built for this many steps, and read at the share of the run that is done
EVALUATION_SHARE = 0.1  # of the budget, for all evaluations during training together
_FIRST_SCORING_SHARE = 0.015  # the locality metrics then take up to three times as long on the same images


@dataclass
class _Usage:
    """What a checkpoint stores of the budget. Times are in seconds."""

    used: float = 0.0  # since the run began to load its data, without the time between a stop and a restart
    setup: float = 0.0  # the part of `used` before the first step
    progress: float = 0.0  # the share of the run that is done, from 0 to 1
    evaluating: float = 0.0  # the part of `used` that evaluations took
    last_evaluation: float = 0.0  # how long the latest evaluation took, which predicts that of the next
    eval_batches: int | None = None  # how many batches each evaluation scores, if there is no time for all


def expected_steps(state: TrainerState) -> int:
    """Return the run's number of steps. Under a time budget it is an estimate from the pace so far."""
    stored = state.stateful_callbacks.get(TimeBudget.__name__)
    if stored is None or not stored["attributes"]["progress"]:
        return state.max_steps
    progress = stored["attributes"]["progress"]
    steps = stored.get("steps", state.global_step)
    if progress >= 1:
        return steps
    return max(math.ceil(steps / max(progress, 1e-6)), steps + 1)


class TimeBudget(TrainerCallback, ExportableState):
    """Ends training when the time is up, or at `max_steps` or `max_epochs` if that comes first.

    It also skips each evaluation that would take evaluations past a tenth of the time.
    """

    def __init__(self, minutes: float, started: float, max_epochs: float | None = None) -> None:
        self.seconds = 60 * minutes
        self.started = started  # when the run began to load its data, by `time.monotonic`
        self.max_epochs = max_epochs
        self.usage = _Usage()
        self.steps = 0

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": asdict(self.usage), "steps": self.steps}

    def follow_clock(self, scheduler: LRScheduler, warmup_steps: float) -> LRScheduler:
        """Make a scheduler of `SCHEDULE_LENGTH` steps follow the clock. A warm-up in steps still counts steps."""
        if not isinstance(scheduler, LambdaLR):  # it follows a score
            return scheduler

        def by_clock(factor: Callable[[int], float]) -> Callable[[int], float]:
            def timed_factor(step: int) -> float:
                warmed = min((step + 1) / max(warmup_steps, 1), 1)
                return factor(round(self.usage.progress * SCHEDULE_LENGTH)) * warmed

            return timed_factor

        return LambdaLR(scheduler.optimizer, [by_clock(factor) for factor in scheduler.lr_lambdas])

    def limit_batches(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield as many batches as the first evaluation had time for, so that all evaluations score the same images."""
        if self.usage.evaluating:
            yield from islice(batches, self.usage.eval_batches)
            return
        deadline = time.monotonic() + _FIRST_SCORING_SHARE * self.seconds
        for count, batch in enumerate(batches):
            if count and time.monotonic() > deadline:
                self.usage.eval_batches = count
                return
            yield batch

    def _elapsed(self, args: TrainingArguments) -> float:
        return max_over_processes(args, round(1000 * (time.monotonic() - self.started))) / 1000

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.first_step = self.steps = state.global_step
        self.step_limit = args.max_steps
        loader = kwargs["train_dataloader"]
        if self.max_epochs and args.max_steps == NO_STEP_LIMIT and has_length(loader):
            steps_per_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps)
            self.step_limit = math.ceil(self.max_epochs * steps_per_epoch)
        state.compute_steps(args, NO_STEP_LIMIT)  # an interval such as 0.25 is a share of the time, not of the steps
        if state.global_step:
            self.usage = _Usage(**state.stateful_callbacks[TimeBudget.__name__]["attributes"])
            self.started = time.monotonic() - self.usage.used
            control.should_training_stop = self.usage.progress >= 1
        else:
            self.usage.setup = self._elapsed(args)
            if self.usage.setup > self.seconds / 2:
                logger.warning(
                    f"Reading the data and the model took {self.usage.setup:.0f} of the {self.seconds:.0f} seconds."
                )
        self._evaluation_start = self._elapsed(args)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        usage = self.usage
        self.steps = state.global_step + 1
        # Several processes must agree on the time. That waits for their GPUs, so they do not do it at every step.
        if args.world_size == 1 or state.global_step % steps_between_checks(args.device) == 0:
            usage.used = self._elapsed(args)
        by_time = 1.0
        if usage.used < self.seconds:
            by_time = (usage.used - usage.setup) / (self.seconds - usage.setup)
        earlier = usage.progress
        usage.progress = min(max(by_time, self.steps / self.step_limit), 1.0)
        state.stateful_callbacks[TimeBudget.__name__] = self.state()  # for `expected_steps`

        def passes(interval: float) -> bool:
            return 0 < interval < 1 and usage.progress // interval > earlier // interval

        is_over = usage.progress >= 1
        control.should_training_stop |= is_over
        control.should_log |= args.logging_strategy == "steps" and passes(args.logging_steps)
        control.should_evaluate |= args.eval_strategy == "steps" and (is_over or passes(args.eval_steps))
        control.should_save |= args.save_strategy == "steps" and (is_over or passes(args.save_steps))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not control.should_evaluate:
            return
        self._evaluation_start = self._elapsed(args)
        may_be_best = control.should_training_stop and args.metric_for_best_model is not None
        if self.usage.evaluating + self.usage.last_evaluation > EVALUATION_SHARE * self.seconds and not may_be_best:
            control.should_evaluate = False

    on_epoch_end = on_step_end

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.usage.last_evaluation = self._elapsed(args) - self._evaluation_start
        self.usage.evaluating += self.usage.last_evaluation
