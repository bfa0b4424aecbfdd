"""A list that keeps its items in a temporary file, so that they do not fill the memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Generic, TypeVar

from .errors import blaming_input

T = TypeVar("T")


class Spooled(Generic[T]):
    """An append-only list. Its file has no name, so not even a killed process leaves it behind.

    Args:
        items: The first items.
        memory_bytes: Items stay in memory until the sizes that `append` was told add up to this.
        folder: Where the file goes. By default it is the system's temporary folder, which may itself be in memory.
    """

    def __init__(self, items: Iterable[T] = (), memory_bytes: float = 0, folder: str | None = None) -> None:
        self.free_bytes = memory_bytes
        self.folder = folder
        self._in_memory: list[T] = []
        self._offsets: list[int] = []
        for item in items:
            self.append(item)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115 (it closes with this object)
        weakref.finalize(self, file.close)
        return file

    def append(self, item: T, num_bytes: int = 0) -> None:
        if self.free_bytes > 0:
            self.free_bytes -= num_bytes
            self._in_memory.append(item)
            return
        place = self.folder or f"{tempfile.gettempdir()} (TMPDIR moves it)"
        with blaming_input(f"Cannot write a temporary file in {place}", OSError):
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(item, self._file)
            self._file.flush()

    def __len__(self) -> int:
        return len(self._in_memory) + len(self._offsets)

    def __getitem__(self, index: int) -> T:
        if index < len(self._in_memory):
            return self._in_memory[index]
        self._file.seek(self._offsets[index - len(self._in_memory)])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))
