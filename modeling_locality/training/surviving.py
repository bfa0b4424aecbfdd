"""The part of `LocalityTrainer` that protects work: atomic checkpoints, saving on a signal, stopping on NaN."""

import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from transformers import Trainer, set_seed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from ..data.randomness import sample_seeds
from ..errors import Interrupted, RunError
from .checkpoints import STAGING, last_complete_checkpoint, seal
from .stopping import StopRequest


class SurvivingTrainer(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stop = StopRequest()
        self._is_staging = False

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint=True` takes the last complete checkpoint, or starts afresh if there is none."""
        if resume_from_checkpoint is True:
            checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
            resume_from_checkpoint = None if checkpoint is None else str(checkpoint)
        self._diverged = torch.zeros((), dtype=torch.bool, device=self.args.device)
        with self._stop.listening():
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self.is_in_train = False

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # the checkpoint's own intervals would win over new ones
        return position

    def _evaluation_is_overdue(self) -> bool:
        """Whether a signal stopped the run at a step that had still to be evaluated."""
        step, strategy = self.state.global_step, self.args.eval_strategy
        if not step or any(entry["step"] == step and "eval_runtime" in entry for entry in self.state.log_history):
            return False
        return (
            self.state.epoch % 1 == 0
            if strategy == "epoch"
            else strategy == "steps" and step % self.state.eval_steps == 0
        )

    def _run_epoch(self, **kwargs: Any) -> None:
        if kwargs["epoch"] == kwargs["epochs_trained"] and self._evaluation_is_overdue():
            self.control.should_evaluate = True
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            self._maybe_log_save_evaluate(self._tr_loss, None, *(kwargs[name] for name in names))
        # Resumed from its last step, the stock loop would take one more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(**kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        # Dropout and stochastic depth depend on the step and the rank alone, whatever ran between two steps.
        # So no generator state needs saving, and only the main process writes.
        set_seed(sample_seeds((self.args.seed, self.args.process_index), [self.state.global_step])[0] % 2**32)
        return super().get_batch_samples(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        pass

    def _load_rng_state(self, checkpoint: str | None) -> None:
        pass

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self._diverged |= ~loss.isfinite()
        return loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_evaluate or self.control.should_save:
            # A finite loss can still have had infinite gradients.
            parameters = (getattr(tensor, "_local_tensor", tensor) for tensor in self.model.parameters())
            self._diverged |= ~torch.stack([tensor.isfinite().all() for tensor in parameters]).all()
        self._stop_if_needed()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _on_any_process(self, *flags: Any) -> list[int]:
        """The largest of each flag over the processes, so that all take the same branch."""
        values = torch.stack([torch.as_tensor(flag, device=self.args.device).long() for flag in flags])
        if self.args.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def _stop_if_needed(self) -> None:
        number, diverged = self._on_any_process(self._stop.number, self._diverged)
        step = self.state.global_step
        if diverged:
            raise RunError(
                f"The loss or the weights became NaN or infinite at step {step}. {self._what_is_kept()} Try a lower "
                "`learning_rate`, a longer warm-up, or `bf16` instead of `fp16`."
            )
        if number:
            self._save_checkpoint(self.model_wrapped, None)
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name} and saved step {step}. Run the same command to resume.",
                number,
            )

    def _what_is_kept(self) -> str:
        checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
        return f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint had been saved yet."

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """Turn a failed write on any process into the same clear error on all."""
        failure = None
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:
            failure = error
        if self._on_any_process(failure is not None)[0]:
            if self.args.should_save:
                shutil.rmtree(Path(self.args.output_dir, STAGING), ignore_errors=True)
            reason = " ".join(str(failure or "the main process failed").split())
            raise RunError(
                f"Could not write {what} in {self.args.output_dir}; is the disk full? ({reason}) "
                f"{self._what_is_kept()} Make room and run the same command to resume."
            ) from failure

    def _get_output_dir(self, trial: Any) -> str:
        folder = super()._get_output_dir(trial)
        return str(Path(folder, STAGING)) if self._is_staging else folder

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Save as the Trainer does, but into a hidden folder that is then renamed."""
        home = Path(self._get_output_dir(trial))
        name = f"checkpoint-{self.state.global_step}"
        staged, final = home / STAGING / name, home / name
        with self._writing(name):
            if self.args.should_save:
                shutil.rmtree(staged.parent, ignore_errors=True)
        with self._writing(name):
            self._is_staging = True
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._is_staging = False
        if self.state.best_model_checkpoint == str(staged):
            self.state.best_model_checkpoint = str(final)
        with self._writing(name):
            if self.args.should_save:
                self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
                seal(staged)
                if final.exists():
                    final.rename(staged.with_name("replaced"))
                staged.rename(final)
                shutil.rmtree(staged.parent)
                rotate_checkpoints(str(home), self.args.save_total_limit, self.state.best_model_checkpoint)
        if self.args.push_to_hub and not self._stop.number:
            self._push_checkpoint(final)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The Trainer calls this while the checkpoint is still hidden; `_push_checkpoint` follows once it is whole."""

    def _push_checkpoint(self, checkpoint: Path) -> None:
        super()._push_from_checkpoint(str(checkpoint))
