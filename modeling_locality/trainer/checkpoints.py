"""Checkpoints that appear whole or not at all."""

import glob
import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from ..core.errors import NewerFormat, UserError
from ..core.files import CHECKPOINT_FILES, CHECKPOINT_MANIFEST_FILE, CHECKPOINT_PREFIX
from ..core.output_folder import OutputFolder
from ..core.storage import read_json, read_record, write_record

logger = logging.getLogger(__name__)


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = folder.glob(f"{CHECKPOINT_PREFIX}*")
    return sorted((path for path in found if re.fullmatch(rf"{CHECKPOINT_PREFIX}\d+", path.name)), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(CHECKPOINT_PREFIX))


def _sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != CHECKPOINT_MANIFEST_FILE)
    return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}


def seal(checkpoint: Path) -> None:
    """Flush every file to the disk, and list them with their sizes."""
    sizes = _sizes(checkpoint)
    for name in sizes:
        with (checkpoint / name).open("rb+") as file:
            os.fsync(file.fileno())
    write_record(checkpoint / CHECKPOINT_MANIFEST_FILE, {"files": sizes})


def is_complete(checkpoint: Path) -> bool:
    try:
        return read_record(checkpoint / CHECKPOINT_MANIFEST_FILE)["files"].items() <= _sizes(checkpoint).items()
    except NewerFormat:
        raise
    except (UserError, KeyError):
        return False


def last_complete_checkpoint(folder: Path) -> Path | None:
    for checkpoint in reversed(list_checkpoints(folder)):
        if is_complete(checkpoint):
            return checkpoint
        logger.warning(f"Passing over {checkpoint}, which is incomplete.")
    return None


def _may_be_edited(path: Path) -> bool:
    """Tell a file that a person could have changed from one that is damaged."""
    if path.suffix == ".json":
        with suppress(UserError):
            return bool(read_json(path))
    return path.suffix == ".py" and path.stat().st_size > 0


def require_free_checkpoints(output: OutputFolder, after_step: int = 0) -> None:
    """Refuse a folder in which a checkpoint to come could meet somebody else's. A damaged one of ours may stay."""
    ahead = [checkpoint for checkpoint in list_checkpoints(output.path) if step_of(checkpoint) > after_step]
    names = [f"{checkpoint.name}/{name}" for checkpoint in ahead for name in CHECKPOINT_FILES]
    output.require_free(*(name for name in names if not output.wrote(name)))


def remove_checkpoint(output: OutputFolder, checkpoint: Path) -> None:
    """Delete what we wrote in a checkpoint, damaged or not. What the user put there stays."""
    names = [path.relative_to(output.path).as_posix() for path in checkpoint.rglob("*") if path.is_file()]
    if not is_complete(checkpoint):
        for name in filter(output.wrote, names):
            if not _may_be_edited(output.path / name):
                output.adopt(name)
    output.remove(*map(glob.escape, names))


def rotate_checkpoints(output: OutputFolder, limit: int | None, kept: Collection[Path]) -> None:
    """Delete our oldest checkpoints down to `limit`, but none of `kept`."""
    if not limit or limit < 0:
        return
    ours = [
        checkpoint
        for checkpoint in list_checkpoints(output.path)
        if any(output.wrote(f"{checkpoint.name}/{path.name}") for path in checkpoint.glob("*"))
    ]
    spare = [checkpoint for checkpoint in ours if checkpoint not in kept]
    for checkpoint in spare[: max(len(ours) - limit, 0)]:
        remove_checkpoint(output, checkpoint)


def restored_step(args: TrainingArguments, state: TrainerState) -> int | None:
    """Return the earlier step whose weights `load_best_model_at_end` brings back, if there is one."""
    if not args.load_best_model_at_end or state.best_model_checkpoint is None:
        return None
    step = step_of(Path(state.best_model_checkpoint))
    return None if step == state.global_step else step
