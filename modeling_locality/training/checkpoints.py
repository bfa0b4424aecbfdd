"""Checkpoints that appear whole or not at all, and that never replace a user's files."""

import glob
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from ..core import files
from ..core.errors import NewerFormat, RunError, UserError
from ..core.output_folder import OutputFolder
from ..core.storage import read_json, read_record, write_failure, write_record
from .parallel import max_over_processes
from .time_budget import TimeBudget

logger = logging.getLogger(__name__)

# Every process writes here, so the name is fixed. The next start clears what a killed run left in it.
_STAGE = Path(files.STAGING_FOLDER, "training")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(files.CHECKPOINT_PREFIX))


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, oldest first."""
    found = [path for path in folder.glob("*") if re.fullmatch(rf"{files.CHECKPOINT_PREFIX}\d+", path.name)]
    return sorted(found, key=step_of)


def _file_sizes(checkpoint: Path) -> dict[str, int]:
    sizes = {}
    for path in checkpoint.rglob("*"):
        if path.is_file() and path.name != files.CHECKPOINT_MANIFEST_FILE:
            sizes[path.relative_to(checkpoint).as_posix()] = path.stat().st_size
    return sizes


def _write_manifest(checkpoint: Path) -> None:
    """Flush every file to the disk, and then list the files with their sizes."""
    sizes = _file_sizes(checkpoint)
    for name in sizes:
        with (checkpoint / name).open("rb+") as file:
            os.fsync(file.fileno())
    write_record(checkpoint / files.CHECKPOINT_MANIFEST_FILE, {"files": sizes})


def is_complete(checkpoint: Path) -> bool:
    """Say whether a checkpoint has every file that its manifest lists, at the listed size.

    The stock Trainer writes no manifest. It writes its state last, so a readable state shows that the rest is there.
    """
    manifest = checkpoint / files.CHECKPOINT_MANIFEST_FILE
    try:
        if not manifest.exists() and not OutputFolder(checkpoint.parent).wrote(f"{checkpoint.name}/{manifest.name}"):
            return "global_step" in read_json(checkpoint / files.TRAINER_STATE_FILE)
        listed = read_record(manifest)["files"]
    except NewerFormat:
        raise
    except (UserError, KeyError):
        return False
    return listed.items() <= _file_sizes(checkpoint).items()


def last_complete_checkpoint(folder: Path) -> Path | None:
    for checkpoint in reversed(list_checkpoints(folder)):
        if is_complete(checkpoint):
            return checkpoint
        logger.warning(f"Skipping {checkpoint}, which is incomplete.")
    return None


def first_group_size(checkpoint: str | None) -> int | None:
    """Return the number of tensors in the first parameter group of a checkpoint's optimizer, if it has one."""
    if checkpoint is None or not Path(checkpoint, OPTIMIZER_NAME).exists():
        return None
    stored = torch.load(Path(checkpoint, OPTIMIZER_NAME), map_location="cpu", mmap=True, weights_only=True)
    return len(stored["param_groups"][0]["params"])


def describe_last_checkpoint(folder: Path) -> str:
    checkpoint = last_complete_checkpoint(folder)
    return f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint had been saved yet."


@contextmanager
def writing_together(args: TrainingArguments, what: str) -> Iterator[None]:
    """Wait for all processes to write `what`. If one of them fails, raise the same `RunError` on all."""
    failure: BaseException | None = None
    try:
        yield
    except RunError as error:
        failure = error.__cause__ or error
    except (OSError, RuntimeError, SafetensorError) as error:
        failure = error
    if not max_over_processes(args, failure is not None):
        return
    folder = Path(args.output_dir)
    reason = write_failure(failure, folder) if failure else "another process failed"
    if args.should_save:
        OutputFolder(folder).discard(folder / _STAGE)
    raise RunError(
        f"Could not write {what} in {folder}: {reason}. {describe_last_checkpoint(folder)} Fix that, and run the same "
        "command to resume."
    ) from failure


def write_staged(args: TrainingArguments, folder: Path, what: str, *steps: Callable[[Path], None]) -> None:
    """Run each step on a hidden folder, on all processes together, and then move its contents into `folder`."""
    stage = folder / _STAGE
    with writing_together(args, what):
        if args.should_save:
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir(parents=True)
    for step in steps:
        with writing_together(args, what):
            step(stage)
    with writing_together(args, what):
        if args.should_save:
            output = OutputFolder(folder)
            output.take(stage)
            output.discard(stage)


def save_atomically(args: TrainingArguments, state: TrainerState, folder: Path, write: Callable[[Path], None]) -> Path:
    """Save the checkpoint that `write` makes in `folder`, delete the oldest ones, and return its path."""
    checkpoint = folder / f"{files.CHECKPOINT_PREFIX}{state.global_step}"

    def complete(stage: Path) -> None:
        find_best_checkpoint(state, folder)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
        if args.should_save:
            state.save_to_json(str(stage / checkpoint.name / files.TRAINER_STATE_FILE))
            _write_manifest(stage / checkpoint.name)
            remove_checkpoint(OutputFolder(folder), checkpoint)

    write_staged(args, folder, checkpoint.name, write, complete)
    with writing_together(args, checkpoint.name):
        rotate_checkpoints(args, folder, kept=[str(checkpoint), state.best_model_checkpoint])
    return checkpoint


def find_best_checkpoint(state: TrainerState, folder: Path) -> None:
    """Set `state.best_model_checkpoint` from the best step. The stored path is wrong once the run's folder moves."""
    best = folder / f"{files.CHECKPOINT_PREFIX}{state.best_global_step}"
    if is_complete(best):
        state.best_model_checkpoint = str(best)


def restored_step(args: TrainingArguments, state: TrainerState) -> int | None:
    """Return the earlier step whose weights `load_best_model_at_end` brings back, if there is one."""
    if not args.load_best_model_at_end or state.best_model_checkpoint is None:
        return None
    step = step_of(Path(state.best_model_checkpoint))
    return None if step == state.global_step else step


class CheckpointRules(TrainerCallback):
    """Prepares the checkpoint folder before the first step, and saves each evaluated step that may be the best."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        find_best_checkpoint(state, Path(args.output_dir))
        if args.save_strategy != "no" and not state.is_hyper_param_search:
            require_free_checkpoints(OutputFolder(args.output_dir), state.global_step)
        if TimeBudget.__name__ not in state.stateful_callbacks:
            state.compute_steps(args, state.max_steps)  # otherwise a checkpoint's intervals win over new ones

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.load_best_model_at_end and control.should_evaluate:
            control.should_save = True

    on_epoch_end = on_step_end


def require_free_checkpoints(output: OutputFolder, after_step: int = 0) -> None:
    """Refuse a folder in which a checkpoint after this step could overwrite a file that we did not write."""
    for checkpoint in list_checkpoints(output.path):
        if step_of(checkpoint) > after_step:
            names = [f"{checkpoint.name}/{name}" for name in files.CHECKPOINT_FILES]
            output.require_free(*(name for name in names if not output.wrote(name)))


def _may_be_edited(path: Path) -> bool:
    """Say whether a changed file looks edited by a person. Otherwise it counts as damaged."""
    if path.suffix == ".json":
        with suppress(UserError):
            return bool(read_json(path))
    return path.suffix == ".py" and path.stat().st_size > 0


def remove_checkpoint(output: OutputFolder, checkpoint: Path) -> None:
    """Delete the files that we wrote in a checkpoint, damaged ones too. The user's files stay."""
    names = [path.relative_to(output.path).as_posix() for path in checkpoint.rglob("*") if path.is_file()]
    if not is_complete(checkpoint):
        for name in names:
            if output.wrote(name) and not _may_be_edited(output.path / name):
                output.adopt(name)
    output.remove(*map(glob.escape, names))


def rotate_checkpoints(args: TrainingArguments, folder: Path, kept: list[str]) -> None:
    """Delete our oldest checkpoints down to `save_total_limit`, but none of `kept`."""
    if not args.should_save or (args.save_total_limit or 0) < 1:
        return
    output = OutputFolder(folder)
    ours = []
    for checkpoint in list_checkpoints(folder):
        if any(output.wrote(f"{checkpoint.name}/{path.name}") for path in checkpoint.glob("*")):
            ours.append(checkpoint)
    spare = [checkpoint for checkpoint in ours if str(checkpoint) not in kept]
    for checkpoint in spare[: max(len(ours) - args.save_total_limit, 0)]:
        remove_checkpoint(output, checkpoint)
