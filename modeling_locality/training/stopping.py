"""Callbacks that stop training early: on a signal, at a deadline, on NaN, or when the score no longer improves."""

import logging
import math
import signal
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..core.errors import Interrupted, Paused, RunError
from .checkpoints import describe_last_checkpoint
from .compat import TrainerWithHooks
from .parallel import local_shard, max_over_processes, steps_between_checks
from .time_budget import expected_steps

logger = logging.getLogger(__name__)

# A launcher forwards the Ctrl-C that the terminal has already delivered. Within this time, the two count as one.
_SAME_SIGNAL_SECONDS = 1.0


@contextmanager
def handling_stop_signals(handler: Callable[[int, types.FrameType | None], None]) -> Iterator[None]:
    """Call `handler` on Ctrl-C or SIGTERM inside the block. Only the main thread can do that."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                earlier_handler = signal.signal(number, handler)
                stack.callback(signal.signal, number, earlier_handler)
        yield


class SafeStop(TrainerCallback):
    """Saves and stops on SIGTERM, on Ctrl-C or at a deadline. On NaN it stops before the weights can be saved."""

    def __init__(self, trainer: TrainerWithHooks) -> None:
        self.trainer = weakref.proxy(trainer)
        self.deadline = math.inf  # when to pause, by `time.monotonic`
        self.signal_number = 0  # of the signal that has arrived
        self.has_diverged = torch.tensor(False, device=trainer.args.device)  # on the device, so no step waits for it
        self._signal_time = 0.0
        self._first_step = 0

    def handle_signal(self, number: int, frame: types.FrameType | None) -> None:
        """Note the signal for the end of the step. A second Ctrl-C stops at once, without saving."""
        if not self.signal_number:
            self.signal_number = number
            self._signal_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signal_time > _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step = state.global_step
        self.has_diverged.zero_()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        uses_weights = control.should_evaluate or control.should_save or control.should_training_stop
        if uses_weights:  # a finite loss can still have had infinite gradients
            are_finite = [local_shard(parameter).isfinite().all() for parameter in self.trainer.model.parameters()]
            self.has_diverged |= ~torch.stack(are_finite).all()
        # Several processes must all check at the same step, whichever of them got a signal.
        is_due = state.global_step % steps_between_checks(args.device) == 0
        if uses_weights or is_due or (self.signal_number and args.world_size == 1):
            self.stop_if_needed(args, state)

    on_epoch_end = on_step_end

    def stop_if_needed(self, args: TrainingArguments, state: TrainerState) -> None:
        """Raise on every process if the run has diverged. After a signal or the deadline, save first."""
        folder = Path(args.output_dir)
        step = state.global_step
        if max_over_processes(args, bool(self.has_diverged)):
            raise RunError(
                f"The loss or the weights are NaN or infinite at step {step}. {describe_last_checkpoint(folder)} Try "
                "a lower `learning_rate`, a longer warm-up, or `bf16` instead of `fp16`."
            )
        number = max_over_processes(args, self.signal_number)
        if number:
            self.trainer.save_checkpoint(folder)
            name = signal.Signals(number).name
            raise Interrupted(f"Stopped by {name} and saved step {step}. Run the same command to resume.", number)
        is_late = max_over_processes(args, time.monotonic() >= self.deadline)
        # A run pauses only after it has taken a step, so that it gets further however short each attempt is.
        if is_late and self._first_step < step < expected_steps(state):
            self.trainer.save_checkpoint(folder)
            raise Paused(f"{folder} is saved at step {step} of {expected_steps(state)}.")


class EarlyStopping(TrainerCallback):
    """Stops after `patience` evaluations without a better score.

    It reads the log, so a resumed run stops at the same step. transformers' callback cannot save a run that resumed
    from a checkpoint without its counter, and stored checkpoints have none.
    """

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        scores = [entry[name] for entry in state.log_history if name in entry and entry["step"]]
        if not scores or control.should_training_stop or state.global_step >= expected_steps(state):
            return
        best = max(scores) if args.greater_is_better else min(scores)
        evaluations_since_best = len(scores) - 1 - scores.index(best)
        if evaluations_since_best >= self.patience:
            logger.info(f"Stopping early: `{name}` has not improved in {self.patience} evaluations.")
            control.should_training_stop = True

    on_train_begin = on_evaluate
