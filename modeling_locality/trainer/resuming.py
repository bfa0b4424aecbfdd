"""The part of `LocalityTrainer` that protects work: atomic checkpoints, saving on a signal, stopping on NaN."""

import shutil
import signal
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed
from transformers.trainer_utils import TrainOutput

from ..core.attributes import replaced
from ..core.errors import Interrupted, Paused, RunError
from ..core.files import CHECKPOINT_PREFIX, STAGING_FOLDER, TRAINER_STATE_FILE
from ..core.output_folder import OutputFolder
from ..core.storage import write_failure
from ..transforms.randomness import sample_seeds
from .checkpoints import (
    is_complete,
    last_complete_checkpoint,
    remove_checkpoint,
    require_free_checkpoints,
    rotate_checkpoints,
    seal,
)
from .compat import OpenTrainer
from .sharding import local_part
from .stopping import StopRequest

_STAGE = "training"  # a fixed name, which every process knows, and which the next start clears after a kill


def steps_between_checks(device: torch.device) -> int:
    """Reading a flag from a GPU makes the host wait for it, and the GPU then idles until the next step is queued."""
    return 1 if device.type == "cpu" else 10


class _StepGuard(TrainerCallback):
    """Stops the run, if it must, before the Trainer evaluates or saves a step."""

    def __init__(self, trainer: "ResumableTrainer") -> None:
        self.trainer = weakref.proxy(trainer)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a checkpoint's own intervals would win over new ones
        self.trainer.stop_request.first_step = state.global_step
        self.trainer.find_best_checkpoint(Path(args.output_dir))
        if args.save_strategy != "no" and not state.is_hyper_param_search:
            require_free_checkpoints(OutputFolder(args.output_dir), state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.load_best_model_at_end and control.should_evaluate:
            control.should_save = True  # a best score needs its checkpoint
        uses_weights = control.should_evaluate or control.should_save or control.should_training_stop
        is_due = state.global_step % steps_between_checks(args.device) == 0
        # Several processes must all look at the same step, whichever of them got a signal.
        must_stop_alone = self.trainer.stop_request.number and args.world_size == 1
        if uses_weights or is_due or must_stop_alone:
            self.trainer.stop_if_needed(check_weights=uses_weights)

    on_epoch_end = on_step_end


class ResumableTrainer(OpenTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stop_request = StopRequest()
        self.add_callback(_StepGuard(self))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint=True` takes the last complete checkpoint, or starts afresh without one."""
        if resume_from_checkpoint is True:
            checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
            resume_from_checkpoint = None if checkpoint is None else str(checkpoint)
        self._diverged = torch.zeros((), dtype=torch.bool, device=self.args.device)
        with self.stop_request.listening():
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self.is_in_train = False

    def evaluation_is_overdue(self) -> bool:
        step, strategy = self.state.global_step, self.args.eval_strategy
        if not step or any(entry["step"] == step and "eval_runtime" in entry for entry in self.state.log_history):
            return False
        if strategy == "epoch":
            return self.state.epoch % 1 == 0
        return strategy == "steps" and step % self.state.eval_steps == 0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list, Tensor | int | None]:
        # Dropout and stochastic depth depend on the step and the rank alone, whatever ran between two steps.
        set_seed(sample_seeds((self.args.seed, self.args.process_index), [self.state.global_step])[0] % 2**32)
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self._diverged |= ~loss.isfinite()
        return loss

    def _on_any_process(self, *flags: Tensor | int) -> list[int]:
        """The largest of each flag over the processes, so that all take the same branch."""
        values = torch.stack([torch.as_tensor(flag, device=self.args.device).long() for flag in flags])
        if self.args.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def stop_if_needed(self, check_weights: bool = False) -> None:
        """Raise on every process if the run has diverged, or save and raise at a signal or the deadline."""
        if check_weights:  # a finite loss can still have had infinite gradients
            are_finite = [local_part(parameter).isfinite().all() for parameter in self.model.parameters()]
            self._diverged |= ~torch.stack(are_finite).all()
        is_late = time.monotonic() >= self.stop_request.deadline
        number, diverged, must_pause = self._on_any_process(self.stop_request.number, self._diverged, is_late)
        step = self.state.global_step
        if diverged:
            raise RunError(
                f"The loss or the weights are NaN or infinite at step {step}. {self._what_is_kept()} Try a lower "
                "`learning_rate`, a longer warm-up, or `bf16` instead of `fp16`."
            )
        if number:
            self.save_checkpoint(Path(self.args.output_dir))
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved step {step}. Run the same command to resume.",
                number,
            )
        has_advanced = step > self.stop_request.first_step  # so that every piece gets further, however short
        if must_pause and has_advanced and step < self.state.max_steps:
            self.save_checkpoint(Path(self.args.output_dir))
            raise Paused(f"{self.args.output_dir} is saved at step {step} of {self.state.max_steps}.")

    def _what_is_kept(self) -> str:
        checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
        return f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint had been saved yet."

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Turn a failed write on any process into the same clear error on all."""
        failure: BaseException | None = None
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:
            failure = error.__cause__ if isinstance(error, RunError) and error.__cause__ else error
        if self._on_any_process(failure is not None)[0]:
            folder = Path(self.args.output_dir)
            reason = write_failure(failure, folder) if failure else "another process failed"
            if self.args.should_save:
                OutputFolder(folder).discard(folder / STAGING_FOLDER / _STAGE)
            raise RunError(
                f"Could not write {what} in {folder}: {reason}. {self._what_is_kept()} Mend that, and run the same "
                "command to resume."
            ) from failure

    def empty_stage(self, what: str, home: Path | None = None) -> Path:
        """Return the hidden folder in which all processes write, before the main one moves it into place."""
        stage = (home or Path(self.args.output_dir)) / STAGING_FOLDER / _STAGE
        with self.writing(what):
            if self.args.should_save:
                shutil.rmtree(stage, ignore_errors=True)
                stage.mkdir(parents=True)
        return stage

    def find_best_checkpoint(self, home: Path, arriving: Path | None = None) -> set[Path]:
        """Point the state at the best checkpoint by its step, since a stored path is stale once the folder moves."""
        best = home / f"{CHECKPOINT_PREFIX}{self.state.best_global_step}"
        if best == arriving or is_complete(best):
            self.state.best_model_checkpoint = str(best)
        return {Path(self.state.best_model_checkpoint)} if self.state.best_model_checkpoint else set()

    def save_checkpoint(self, home: Path, trial: object = None) -> None:
        """Save as the Trainer does, but into a hidden folder that is then renamed."""
        name = f"{CHECKPOINT_PREFIX}{self.state.global_step}"
        stage, final = self.empty_stage(name, home), home / name
        with self.writing(name):
            super().save_checkpoint(stage, trial)
        best = self.find_best_checkpoint(home, arriving=final)
        with self.writing(name):
            if self.args.should_save:
                self.state.save_to_json(str(stage / name / TRAINER_STATE_FILE))
                seal(stage / name)
                output = OutputFolder(home)
                remove_checkpoint(output, final)
                output.take(stage)
                output.discard(stage)
                rotate_checkpoints(output, self.args.save_total_limit, {final, *best})
        if self.args.push_to_hub and not self.stop_request.number:
            self.push_checkpoint(final)

    def finish_training(self, home: Path, finish: Callable[[], TrainOutput]) -> TrainOutput:
        best, limit = self.find_best_checkpoint(home), self.args.save_total_limit
        with replaced(self.args, "save_total_limit", None):  # the Trainer would delete any folder named like ours
            result = finish()
        if best and limit == 1 and self.args.should_save:
            rotate_checkpoints(OutputFolder(home), limit, best)
        return result
