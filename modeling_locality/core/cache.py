"""Our part of the Hugging Face cache: `$HF_HOME/assets/modeling-locality`. It is safe to delete."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """Return the folder for `key`, which `fill` writes the first time. It appears whole or not at all."""
    folder = cached_assets_path("modeling-locality", kind) / key[:16]
    unfinished = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            fill(unfinished)
            unfinished.rename(folder)
    return folder
