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

from ..metrics.locality_accumulator import LOCALITY_TITLES
from ..metrics.review import SCORE_TITLES
from .time_budget import expected_steps

_SHOWN = {"loss": "loss", **SCORE_TITLES, **LOCALITY_TITLES}


class RunProgress(TrainerCallback):
    """Shows a progress bar with the loss, and a line for each evaluation. A log file gets lines instead of the bar."""

    def __init__(self, num_eval_rows: int | None) -> None:
        self.num_eval_rows = num_eval_rows  # in the whole evaluation set, so that a score on fewer images can say so
        self._bar: tqdm | None = None
        self._scoring_bar: tqdm | None = None
        self._first_step = 0
        self._start = 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step = state.global_step
        self._start = time.monotonic()
        if state.is_world_process_zero and not args.disable_tqdm and sys.stderr.isatty():
            steps = {"total": expected_steps(state), "initial": state.global_step, "unit": "step"}
            self._bar = tqdm(desc="Training", smoothing=0, dynamic_ncols=True, **steps)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._bar is not None:
            self._bar.total = expected_steps(state)
            self._bar.update()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._scoring_bar is None:
            loader = kwargs["eval_dataloader"]
            total = len(loader) if has_length(loader) else None
            is_hidden = args.disable_tqdm or not state.is_world_process_zero
            self._scoring_bar = tqdm(desc="Scoring", total=total, leave=False, delay=1, disable=is_hidden or None)
        self._scoring_bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if self._scoring_bar is not None:
            self._scoring_bar.close()
            self._scoring_bar = None
        if not state.is_world_process_zero:
            return
        step = f"Step {state.global_step}/{expected_steps(state)}"
        scores = [f"{title} {logs[f'eval_{name}']:.4f}" for name, title in _SHOWN.items() if f"eval_{name}" in logs]
        if scores:
            tqdm.write(f"{step}, {self._describe_evaluation(logs['eval_samples'])}: {', '.join(scores)}", sys.stderr)
        elif "loss" in logs and self._bar is not None:
            self._bar.set_postfix_str(f"loss {logs['loss']:.4f}")
        elif "loss" in logs:
            seconds_per_step = (time.monotonic() - self._start) / (state.global_step - self._first_step)
            left = tqdm.format_interval(seconds_per_step * (expected_steps(state) - state.global_step))
            tqdm.write(f"{step}: loss {logs['loss']:.4f}, {left} left", sys.stderr)

    def _describe_evaluation(self, num_scored: int) -> str:
        if self.num_eval_rows is None:
            return f"evaluation on {num_scored} images"
        if num_scored < self.num_eval_rows:
            return f"evaluation on a subset, {num_scored} of {self.num_eval_rows} images"
        return "evaluation"

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def show_progress(trainer: Trainer, num_eval_rows: int | None, is_timed: bool) -> None:
    """Replace the Trainer's printing of raw logs. A notebook keeps its own table, unless the run is timed."""
    for callback in list(trainer.callback_handler.callbacks):
        is_in_notebook = type(callback).__name__ == "NotebookProgressCallback"  # importing it needs IPython
        if isinstance(callback, ProgressCallback | PrinterCallback) or (is_timed and is_in_notebook):
            trainer.remove_callback(callback)
            trainer.add_callback(RunProgress(num_eval_rows))
