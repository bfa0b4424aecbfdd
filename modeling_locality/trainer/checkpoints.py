"""Checkpoints that appear whole or not at all."""

import logging
import os
import re
from pathlib import Path

from ..core.errors import NewerFormat, UserError
from ..core.files import CHECKPOINT_MANIFEST_FILE
from ..core.storage import read_record, write_record

logger = logging.getLogger(__name__)


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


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
