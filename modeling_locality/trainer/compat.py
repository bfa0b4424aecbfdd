"""Private names of transformers, torch and FSDP. `tests/test_compat.py` fails when one of them changes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import TrainOutput

from ..core.attributes import replaced
from .replicas import AutocastDataParallel


class OpenTrainer(Trainer):
    """The Trainer, with a public name for each step that we change and that has no public hook."""

    control: TrainerControl
    _checkpoint_home: Path | None = None

    def write_model(self, folder: Path) -> None:
        """Save the model, and push nothing."""
        super().save_model(str(folder), _internal_call=True)

    def write_final_model(self, folder: Path) -> None:
        """The same, without what only resuming needs."""
        self.write_model(folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model so that `from_pretrained` loads it. With `push_to_hub`, a user's call also pushes it."""
        write = self.write_model if self._checkpoint_home else self.write_final_model
        write(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def restore_model(self, checkpoint: str, model: nn.Module | None) -> None:
        """Load a checkpoint's weights, to resume."""
        super()._load_from_checkpoint(checkpoint, model)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.restore_model(resume_from_checkpoint, model)

    def restore_best_model(self) -> None:
        super()._load_best_model()

    def _load_best_model(self) -> None:
        self.restore_best_model()

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        wrapped = super()._wrap_model(model, *args, **kwargs)
        if type(wrapped) is nn.DataParallel:
            return AutocastDataParallel(wrapped.module, self.accelerator.autocast)
        return wrapped

    # The Trainer writes a checkpoint in place, and `on_save` comes only after it has deleted the older ones.

    def save_checkpoint(self, home: Path, trial: object = None) -> None:
        """Write `checkpoint-STEP` into `home`, as the Trainer does, and push nothing."""
        with replaced(self, "_checkpoint_home", home):
            super()._save_checkpoint(self.model_wrapped, trial)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.save_checkpoint(Path(super()._get_output_dir(trial)), trial)

    def _get_output_dir(self, trial: object) -> str:
        return str(self._checkpoint_home or super()._get_output_dir(trial))

    def finish_training(self, home: Path, finish: Callable[[], TrainOutput]) -> TrainOutput:
        """Call `finish`, which loads the best checkpoint in `home` and deletes others, before `on_train_end`."""
        return finish()

    def _finalize_training(self, trial: object, *args: Any, **kwargs: Any) -> TrainOutput:
        finish = partial(super()._finalize_training, trial, *args, **kwargs)
        return self.finish_training(Path(self._get_output_dir(trial)), finish)

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Push as the Trainer does while it trains."""
        super()._push_from_checkpoint(str(checkpoint))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        pass

    # Our random numbers follow from the step, so there is no generator state to keep. Every process would write one.

    def _save_rng_state(self, output_dir: str) -> None:
        pass

    def _load_rng_state(self, checkpoint: str | None) -> None:
        pass

    # No callback can ask for an evaluation before the first resumed step, or keep that step from being taken.

    def evaluation_is_overdue(self) -> bool:
        """Say whether the step that training resumes from has still to be evaluated."""
        return False

    def _run_epoch(self, **kwargs: Any) -> None:
        if kwargs["epoch"] == kwargs["epochs_trained"] and self.evaluation_is_overdue():
            self.control.should_evaluate = True
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            self._maybe_log_save_evaluate(self._tr_loss, None, *(kwargs[name] for name in names))
        # Resumed from its last step, the stock loop would take one more.
        if self.state.global_step < self.state.max_steps:
            with self._skipping_in(kwargs["train_dataloader"]):
                super()._run_epoch(**kwargs)

    def _skipping_in(self, loader: DataLoader) -> AbstractContextManager:
        """transformers 5.17 has no `get_resumed_dataloader`, and would rebuild our loader without its epoch."""
        if hasattr(Trainer, "get_resumed_dataloader") or not hasattr(loader, "skip"):
            return nullcontext()
        return replaced(sys.modules[Trainer.__module__], "skip_first_batches", self.get_resumed_dataloader)


def stop_workers(loader: DataLoader, iterator: Iterator | None) -> None:
    """End a loader's workers now. Otherwise that waits for the garbage collector."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()  # type: ignore[union-attr]
    loader._iterator = None  # where persistent workers are kept
