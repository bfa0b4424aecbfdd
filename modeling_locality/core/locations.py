"""Telling a local path from a Hub id."""

import re
from pathlib import Path

_MAX_PATH_LENGTH = 4096


def is_local_path(value: object) -> bool:
    return isinstance(value, str) and len(value) < _MAX_PATH_LENGTH and Path(value).expanduser().exists()


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None and not Path(name).exists()


def resolved_name(name: str) -> str:
    """The same text for the same data, from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def shown_name(name: str) -> str:
    """A report gets passed on, so it keeps only the end of an absolute path."""
    return "/".join(Path(name).parts[1:][-2:]) if Path(name).expanduser().is_absolute() else name
