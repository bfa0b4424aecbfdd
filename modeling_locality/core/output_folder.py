"""The folder that a command writes to. It records the files that we wrote, and changes no others."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .errors import RunError, UserError, blaming_input, some
from .files import CONFIG_FILE, LOCK_FILE, RECORD_FILE, STAGING_FOLDER
from .storage import Json, write_failure, write_record, write_text
from .unrecorded_files import unrecorded_own_files

_STAGE_PREFIX = "locality-stage-"
_ABANDONED_SECONDS = 3600


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


class OutputFolder:
    """A file is ours while it has the contents that we gave it, so one that the user has edited is theirs.

    The record has a line of `[name, digest]` for each write. It is only added to, and before the file moves into place,
    so a kill at any moment leaves every file of ours in it. Names are relative, so the folder can move.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()

    @cached_property
    def _digests(self) -> dict[str, set[str]]:
        digests: dict[str, set[str]] = defaultdict(set)
        record = self.path / RECORD_FILE
        if not record.is_file():
            for name in unrecorded_own_files(self.path):
                digests[name].add(_digest(self.path / name))
            return digests
        for line in record.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a kill or a full disk cut short
                name, digest = json.loads(line)
                digests[name].add(digest)
        return digests

    def _record(self, entries: Iterable[tuple[str, str]]) -> None:
        record, lines = self.path / RECORD_FILE, list(entries)
        for name, digest in lines:
            self._digests[name].add(digest)
        if not record.exists():
            known = [(name, digest) for name, digests in self._digests.items() for digest in digests]
            write_text(record, "\n".join(map(json.dumps, known)))
            return
        with record.open("a") as file:
            file.write("".join(f"\n{json.dumps(line)}" for line in lines))

    def wrote(self, name: str) -> bool:
        """Say whether we wrote a file of this name, whatever it holds now."""
        return name in self._digests

    def owns(self, name: str) -> bool:
        path = self.path / name
        return self.wrote(name) and path.is_file() and not path.is_symlink() and _digest(path) in self._digests[name]

    def _matches(self, patterns: Iterable[str]) -> list[str]:
        found = {path for pattern in patterns for path in self.path.glob(pattern)}
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    def require_free(self, *patterns: str) -> None:
        """Refuse the folder if writing files that match these glob patterns could replace one that is not ours."""
        self._require_free([*patterns, *self._matches(patterns)])

    def _require_free(self, names: Iterable[str]) -> None:
        paths = [self.path / name for name in names]
        folders = {self.path / STAGING_FOLDER, self.path, *(folder for path in paths for folder in path.parents)}
        taken = {folder for folder in folders if os.path.lexists(folder) and not folder.is_dir()}
        for path in filter(os.path.lexists, paths):
            if not self.owns(path.relative_to(self.path).as_posix()):
                taken.add(path)
        if taken:
            raise UserError(
                f"Writing in {self.path} could overwrite files that modeling-locality did not write, or that have been "
                f"changed since: {some(sorted(taken), 3)}. Move them, or give another `--output_dir`."
            )

    @contextmanager
    def writing(self, what: str) -> Iterator[Path]:
        """Yield an empty folder. What it holds at the end moves into this one; after an error, nothing does."""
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
        """A kill leaves its stage behind. A recent one may be another command's."""
        for stage in (self.path / STAGING_FOLDER).glob(f"{_STAGE_PREFIX}*"):
            with suppress(OSError):
                if time.time() - stage.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(stage)

    def take(self, stage: Path) -> None:
        """Move in all that `stage` holds. A subfolder that is new here arrives at once."""
        names = _files_in(stage)
        self._require_free(names)
        self._record((name, _digest(stage / name)) for name in names)
        _move_contents(stage, self.path)

    def discard(self, stage: Path) -> None:
        shutil.rmtree(stage, ignore_errors=True)
        with suppress(OSError):  # it is in use
            (self.path / STAGING_FOLDER).rmdir()

    def write_record(self, name: str, record: Json) -> None:
        with self.writing(name) as stage:
            write_record(stage / name, record)

    def adopt(self, name: str) -> None:
        """Count a file as ours, for a caller that will keep the user's edits when it writes it again."""
        self._record([(name, _digest(self.path / name))])

    def remove(self, *patterns: str) -> None:
        """Delete those of our files that match, and the subfolders that this leaves empty."""
        names = [name for name in self._matches(patterns) if self.owns(name)]
        if names:
            self._record([])  # without a record, a file may be known only by another that goes before it
        for name in names:
            (self.path / name).unlink()
            with suppress(OSError):  # it holds more
                for folder in Path(name).parents[:-1]:
                    (self.path / folder).rmdir()

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keep other processes out. The system releases the lock of a process that dies."""
        self.require_free()
        path = self.path / LOCK_FILE
        if path.is_symlink() or (path.exists() and path.stat().st_size):  # locking empties the file
            self.require_free(LOCK_FILE)
        with blaming_input(f"Cannot write in {self.path}", OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path, blocking=wait)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(f"Another run is using {self.path} right now. Give another `--output_dir`.") from None
        vars(self).pop("_digests", None)  # the last holder may have written since they were read
        try:
            yield
        finally:
            lock.release()


def _move_contents(source: Path, target: Path) -> None:
    # The config goes last, since a folder that has one passes for a model.
    for path in sorted(source.iterdir(), key=lambda path: path.name == CONFIG_FILE):
        if path.is_dir() and (target / path.name).is_dir():
            _move_contents(path, target / path.name)
        else:
            shutil.move(path, target / path.name)
