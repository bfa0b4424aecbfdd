"""A run's progress on the console."""

import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_utils import has_length

from ..metrics.titles import LOCALITY_TITLES, SCORE_TITLES

_SHOWN = {"loss": "loss", **SCORE_TITLES, **LOCALITY_TITLES}


class RunProgress(TrainerCallback):
    """A bar with the loss and the time left, and a line for each evaluation. A log file gets lines instead of a bar.

    The time left follows from the steps since this start, with their evaluations and saves.
    """

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._scoring: tqdm | None = None
        self._first_step, self._start = 0, 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step, self._start = state.global_step, time.monotonic()
        if state.is_world_process_zero and not args.disable_tqdm and sys.stderr.isatty():
            steps = {"total": state.max_steps, "initial": state.global_step, "unit": "step"}
            self._bar = tqdm(desc="Training", smoothing=0, dynamic_ncols=True, **steps)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._bar is not None:
            self._bar.total = state.max_steps  # under a time budget it is an estimate
            self._bar.update()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._scoring is None:
            loader = kwargs["eval_dataloader"]
            total = len(loader) if has_length(loader) else None
            is_hidden = args.disable_tqdm or not state.is_world_process_zero
            self._scoring = tqdm(desc="Scoring", total=total, leave=False, delay=1, disable=is_hidden or None)
        self._scoring.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if self._scoring is not None:
            self._scoring.close()
            self._scoring = None
        if not state.is_world_process_zero:
            return
        step = f"Step {state.global_step}/{state.max_steps}"
        scores = [f"{title} {logs[f'eval_{name}']:.4f}" for name, title in _SHOWN.items() if f"eval_{name}" in logs]
        if scores:
            tqdm.write(f"{step}, evaluation: {', '.join(scores)}", sys.stderr)
        elif "loss" in logs and self._bar is not None:
            self._bar.set_postfix_str(f"loss {logs['loss']:.4f}")
        elif "loss" in logs:
            per_step = (time.monotonic() - self._start) / (state.global_step - self._first_step)
            left = tqdm.format_interval(per_step * (state.max_steps - state.global_step))
            tqdm.write(f"{step}: loss {logs['loss']:.4f}, {left} left", sys.stderr)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def show_progress(trainer: Trainer, is_timed: bool) -> None:
    """Replace the Trainer's own printing of raw logs. A notebook keeps its table, if the number of steps is known."""
    for callback in list(trainer.callback_handler.callbacks):
        is_in_notebook = type(callback).__name__ == "NotebookProgressCallback"  # importing it needs IPython
        if isinstance(callback, ProgressCallback | PrinterCallback) or (is_timed and is_in_notebook):
            trainer.remove_callback(callback)
            trainer.add_callback(RunProgress())
