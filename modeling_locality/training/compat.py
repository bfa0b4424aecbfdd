"""Private names of transformers, torch and Python. The tests of resuming and saving fail when one changes."""

import multiprocessing
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput

from ..core.compat import replaced
from .checkpoints import find_best_checkpoint, rotate_checkpoints


def latest_results(state: TrainerState) -> dict[str, float]:
    """Return the last logged evaluation if it was of the present step, and otherwise nothing."""
    for entry in reversed(state.log_history):
        if entry["step"] == state.global_step and any(re.fullmatch("eval_(.*_)?runtime", key) for key in entry):
            return entry
    return {}


class TrainerWithHooks(Trainer):
    """The Trainer, with a public hook for each step that we change and that no callback can reach."""

    control: TrainerControl

    @property
    def seeds_each_step(self) -> bool:
        """Whether the random numbers depend only on the seed and the step, so that a checkpoint need not hold them."""
        raise NotImplementedError

    def save_checkpoint(self, folder: Path) -> None:
        """Save `checkpoint-STEP` in `folder`."""
        raise NotImplementedError

    def load_trained_weights(self, checkpoint: Path) -> bool:
        """Load a checkpoint's weights, or return False to leave that to the Trainer."""
        raise NotImplementedError

    def latest_results(self) -> dict[str, float]:
        return latest_results(self.state)

    def _evaluation_is_overdue(self) -> bool:
        """Say whether the step that training resumes from was saved before its evaluation."""
        step = self.state.global_step
        if not step or self.latest_results():
            return False
        if self.args.eval_strategy == "epoch":
            return self.state.epoch % 1 == 0 and self.state.epoch >= self.args.eval_delay
        return self.args.eval_strategy == "steps" and step % self.state.eval_steps == 0 and step >= self.args.eval_delay

    def write_stock_checkpoint(self, folder: Path) -> None:
        """Write `checkpoint-STEP` in `folder` as the Trainer does, and push nothing."""
        with replaced(self.args, "output_dir", str(folder)), replaced(self.args, "push_to_hub", False):
            super()._save_checkpoint(self.model_wrapped, trial=None)
        if self.args.should_save:
            for path in folder.glob(f"*/{TRAINING_ARGS_NAME}"):  # it was saved with the two replaced values
                torch.save(self.args, path)

    def push_stock_checkpoint(self, checkpoint: Path) -> None:
        self._push_from_checkpoint(str(checkpoint))

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        # The Trainer writes in place, and `on_save` comes only after it has deleted the older checkpoints.
        self.save_checkpoint(Path(self._get_output_dir(trial)))

    def _save_rng_state(self, output_dir: str) -> None:
        if not self.seeds_each_step:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.load_trained_weights(Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self.load_trained_weights(Path(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _finalize_training(self, trial: object, *args: Any, **kwargs: Any) -> TrainOutput:
        folder = Path(self._get_output_dir(trial))
        find_best_checkpoint(self.state, folder)
        # With a limit of 1, the Trainer would delete every other folder named `checkpoint-N`, the user's too.
        with replaced(self.args, "save_total_limit", None):
            output = super()._finalize_training(trial, *args, **kwargs)
        if self.state.best_model_checkpoint and self.args.save_total_limit == 1:
            rotate_checkpoints(self.args, folder, kept=[self.state.best_model_checkpoint])
        return output

    def _run_epoch(self, **kwargs: Any) -> None:
        if kwargs["epoch"] == kwargs["epochs_trained"] and self._evaluation_is_overdue():
            self.control.should_evaluate = True
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            self._maybe_log_save_evaluate(self._tr_loss, None, *(kwargs[name] for name in names))
        if self.control.should_training_stop or self.state.global_step >= self.state.max_steps:
            return  # a run that resumes from its last step would otherwise take one more
        with ExitStack() as stack:
            if not hasattr(Trainer, "get_resumed_dataloader") and hasattr(kwargs["train_dataloader"], "skip"):
                # transformers 5.17 lacks that hook, and would rebuild our loader without its epoch.
                module = sys.modules[Trainer.__module__]
                stack.enter_context(replaced(module, "skip_first_batches", self.get_resumed_dataloader))
            super()._run_epoch(**kwargs)


def stop_workers(loader: DataLoader, iterator: Iterator | None) -> None:
    """End a loader's workers now, instead of when the garbage collector finds them."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()  # type: ignore[union-attr]
    loader._iterator = None  # where persistent workers are kept


def is_worker_importing_script() -> bool:
    """Say whether this is a worker process that is still importing the script which started it."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)
