"""Where things are: local paths and Hub ids, the files shipped with the package, and our cache folder."""

import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from filelock import FileLock
from huggingface_hub import cached_assets_path

_MAX_PATH_LENGTH = 4096
_PACKAGE = Path(__file__).parents[1]


def is_local_path(value: object) -> bool:
    return isinstance(value, str) and len(value) < _MAX_PATH_LENGTH and Path(value).expanduser().exists()


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None and not Path(name).exists()


def resolved_name(name: str) -> str:
    """Make a local path absolute, so that it names the same data from any directory. A Hub id is unchanged."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def shown_name(name: str) -> str:
    """Shorten an absolute path to its last two parts, because reports get shared with other people."""
    if not Path(name).expanduser().is_absolute():
        return name
    return "/".join(Path(name).parts[1:][-2:])


def take_stem(name: str, taken: set[str]) -> str:
    """Return a stem for an image's output files that is not in `taken`, and add it to `taken`.

    The extension is dropped, unless two images such as `a.jpg` and `a.png` would then share their outputs.
    """
    # A Dataset row brings its own file name, which must not lead out of the output folder.
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
    name = "/".join(parts) or "_"
    candidates = (str(PurePosixPath(name).with_suffix("")), name, f"{name}.{len(taken)}")
    stem = next(stem for stem in candidates if stem.casefold() not in taken)
    taken.add(stem.casefold())
    return stem


def shell_word(name: str) -> str:
    """Quote a Hub id or a path for a shell command. A path is made relative to the working or home directory."""
    path = Path(name).expanduser()
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        name = str(path.relative_to(Path.cwd()))
    elif path.is_absolute() and path.is_relative_to(Path.home()):
        return f"~/{shlex.quote(str(path.relative_to(Path.home())))}"
    if name.startswith("-"):  # it would be taken for a flag
        name = f"./{name}"
    return shlex.quote(name)


def shipped(name: str) -> Path:
    """Return a top-level folder of the repository, such as `configs`. A wheel carries it inside the package."""
    in_wheel = _PACKAGE / "shipped" / name
    return in_wheel if in_wheel.exists() else _PACKAGE.parent / name


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache folder for `key`, and call `fill` to write it if it does not exist yet.

    The folder appears whole or not at all. It is under `$HF_HOME/assets/modeling-locality`, which is safe to delete.
    """
    folder = cached_assets_path("modeling-locality", kind) / key[:16]
    unfinished = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            fill(unfinished)
            unfinished.rename(folder)
    return folder
