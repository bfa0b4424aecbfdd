"""The folder that a command writes to. It keeps a record of the files that we wrote, and changes no others."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .errors import RunError, UserError, blaming_input, some
from .files import CONFIG_FILE, LOCK_FILE, RECORD_FILE, STAGING_FOLDER
from .storage import write_failure, write_record, write_text

_STAGE_PREFIX = "locality-stage-"
_ABANDONED_SECONDS = 3600


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


class OutputFolder:
    """A folder in which we replace or delete only files that we wrote and that the user has not edited since.

    Files are first written to a staging folder (a "stage") and then moved into place. Before each move, a line of
    `[name, digest]` is appended to the record file, so the record is complete even if the process is killed. The names
    are relative, so the folder can be moved.

    Args:
        unrecorded: Glob patterns of the files that count as ours if the folder has no record.
    """

    def __init__(self, path: str | os.PathLike, unrecorded: Iterable[str] = ()) -> None:
        self.path = Path(path).expanduser()
        self._unrecorded = tuple(unrecorded)

    @cached_property
    def _digests(self) -> dict[str, set[str]]:
        digests: dict[str, set[str]] = defaultdict(set)
        record = self.path / RECORD_FILE
        if not record.is_file():
            for name in self._matches(self._unrecorded):
                if (self.path / name).is_file():
                    digests[name].add(file_digest(self.path / name))
            return digests
        for line in record.read_bytes().splitlines():
            with suppress(ValueError, TypeError, RecursionError):  # a kill or a full disk can cut a line short
                name, digest = json.loads(line)
                digests[name].add(digest)
        return digests

    def _record(self, new_digests: Mapping[str, str]) -> None:
        """Append files to the record. A folder without a record first gets one of its `unrecorded` files."""
        record = self.path / RECORD_FILE
        if not record.exists():
            lines = []
            for name, digests in self._digests.items():
                lines += [json.dumps((name, digest)) for digest in digests]
            write_text(record, "\n".join(lines))
        with record.open("a") as file:
            for name, digest in new_digests.items():
                self._digests[name].add(digest)
                file.write(f"\n{json.dumps((name, digest))}")

    @property
    def names(self) -> list[str]:
        """The relative paths of all the files that we wrote, even if they have been edited or deleted since."""
        return list(self._digests)

    def wrote(self, name: str) -> bool:
        """Whether we wrote a file of this name, even if the user has edited it since."""
        return name in self._digests

    def owns(self, name: str) -> bool:
        """Whether the file still holds what we wrote."""
        path = self.path / name
        is_plain_file = path.is_file() and not path.is_symlink()
        return self.wrote(name) and is_plain_file and file_digest(path) in self._digests[name]

    def _matches(self, patterns: Iterable[str]) -> list[str]:
        found: set[Path] = set()
        for pattern in patterns:
            found.update(self.path.glob(pattern))
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    def written(self, *patterns: str) -> list[str]:
        """Return the files that match these glob patterns and that we wrote, even if they have been edited since."""
        return [name for name in self._matches(patterns) if self.wrote(name)]

    def require_free(self, *patterns: str) -> None:
        """Refuse the folder if writing files that match these glob patterns could replace one that is not ours."""
        self.require_unchanged([*patterns, *self._matches(patterns)])

    def require_unchanged(self, names: Iterable[str]) -> None:
        """Refuse the folder if one of these files exists and does not hold what we wrote."""
        taken = set()
        folders = {self.path, self.path / STAGING_FOLDER}
        for name in names:
            path = self.path / name
            folders.update(path.parents)
            if os.path.lexists(path) and not self.owns(path.relative_to(self.path).as_posix()):
                taken.add(path)
        taken |= {folder for folder in folders if os.path.lexists(folder) and not folder.is_dir()}
        if taken:
            raise UserError(
                f"Writing in {self.path} could overwrite files that modeling-locality did not write, or that have been "
                f"changed since: {some(sorted(taken), 3)}. Give another `--output_dir`, or move them together with "
                "any files that they need, such as a label's photo."
            )

    @contextmanager
    def writing(self, what: str) -> Iterator[Path]:
        """Yield an empty stage, and move its files into this folder afterwards. After an error, nothing is moved."""
        self.require_free()
        stage = None
        try:
            (self.path / STAGING_FOLDER).mkdir(parents=True, exist_ok=True)
            self._clear_abandoned_stages()
            stage = Path(tempfile.mkdtemp(prefix=_STAGE_PREFIX, dir=self.path / STAGING_FOLDER))
            yield stage
            self.take(stage)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Could not write {what} in {self.path}: {write_failure(error, self.path)}.") from error
        finally:
            if stage is not None:
                self.discard(stage)

    def _clear_abandoned_stages(self) -> None:
        """Delete old stages that killed processes left behind. A recent stage may belong to a running command."""
        for stage in (self.path / STAGING_FOLDER).glob(f"{_STAGE_PREFIX}*"):
            with suppress(OSError):
                if time.time() - stage.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(stage)

    def take(self, stage: Path) -> None:
        """Move the contents of `stage` into this folder. A new subfolder is moved in one step, with all its files."""
        names = sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())
        self.require_unchanged(names)
        self._record({name: file_digest(stage / name) for name in names})
        _move_contents(stage, self.path)

    def discard(self, stage: Path) -> None:
        shutil.rmtree(stage, ignore_errors=True)
        with suppress(OSError):  # another stage is still in it
            (self.path / STAGING_FOLDER).rmdir()

    def write_record(self, name: str, record: Mapping[str, object]) -> None:
        with self.writing(name) as stage:
            write_record(stage / name, record)

    def adopt(self, name: str) -> None:
        """Record a file that the user edited as ours. The caller must keep those edits when it rewrites the file."""
        self._record({name: file_digest(self.path / name)})

    def remove(self, *patterns: str) -> None:
        """Delete our files that match these glob patterns, and the subfolders that become empty."""
        for name in filter(self.owns, self._matches(patterns)):
            (self.path / name).unlink()
            with suppress(OSError):  # the subfolder is not empty
                for folder in Path(name).parents[:-1]:
                    (self.path / folder).rmdir()

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Lock the folder against other processes. The operating system releases the lock if this process dies."""
        self.require_free()
        path = self.path / LOCK_FILE
        if path.is_symlink() or (path.exists() and path.stat().st_size):  # the user's own file: locking would empty it
            self.require_free(LOCK_FILE)
        with blaming_input(f"Cannot write in {self.path}", OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path, blocking=wait)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(f"Another run is using {self.path} right now. Give another `--output_dir`.") from None
        vars(self).pop("_digests", None)  # read the record again, as the lock's last holder may have added to it
        try:
            yield
        finally:
            lock.release()


def _move_contents(source: Path, target: Path) -> None:
    # config.json is moved last, because a folder that has one is taken for a complete model.
    for path in sorted(source.iterdir(), key=lambda path: path.name == CONFIG_FILE):
        if path.is_dir() and (target / path.name).is_dir():
            _move_contents(path, target / path.name)
        else:
            _replace(path, target / path.name)


def _replace(source: Path, target: Path) -> None:
    """Move a file or a new folder atomically. `shutil.move` would copy over an existing file on Windows."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The target is on another file system, as a linked subfolder can be. Copy it there first, under another name.
        with tempfile.TemporaryDirectory(prefix=f".{_STAGE_PREFIX}", dir=target.parent) as nearby:
            Path(shutil.move(source, nearby)).replace(target)
