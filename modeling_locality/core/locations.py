"""Telling a local path from a Hub id."""

import re
import shlex
from pathlib import Path, PurePosixPath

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


def take_stem(name: str, taken: set[str]) -> str:
    """Return a name for an image's outputs that is not in `taken`, and add it. `a.jpg` and `a.png` must differ."""
    # A row of a Dataset brings its own name, which must not lead out of the folder.
    name = "/".join(part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")) or "_"
    stems = (str(PurePosixPath(name).with_suffix("")), name, f"{name}.{len(taken)}")
    stem = next(stem for stem in stems if stem.casefold() not in taken)
    taken.add(stem.casefold())
    return stem


def shell_word(name: str) -> str:
    """Return a Hub id or a path as one word of a command to paste, with no more of the path than that needs."""
    path = Path(name).expanduser()
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        name = str(path.relative_to(Path.cwd()))
    elif path.is_absolute() and path.is_relative_to(Path.home()):
        return f"~/{shlex.quote(str(path.relative_to(Path.home())))}"
    return shlex.quote(f"./{name}" if name.startswith("-") else name)
