"""Adds predictions to a folder, whose tables always list the photos that have files there.

A folder holds the predictions of one model with one set of options. So a photo that is predicted again has the rows
that it had, and the tables only ever grow.
"""

import csv
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from shutil import copyfile
from typing import Any, NamedTuple, Protocol

from ..core.errors import UserError, some
from ..core.files import PREDICTED_PHOTOS_FILE, PREDICTION_FILES
from ..core.locations import take_stem
from ..core.output_folder import OutputFolder
from ..core.storage import csv_cell, csv_text, read_record, write_record

_TABLES_SHARE = 0.1  # of the time, at most, goes into writing the tables again
_CURE = "Give another `--output_dir`, or `--overwrite` to delete the predictions that are there."


class Photo(NamedTuple):
    name: str
    checksum: int  # of its pixels


class SharedFile(Protocol):
    """A file that holds something of every photo."""

    name: str

    def read(self, path: Path) -> None:
        """Note which photos the file of an earlier batch has."""

    def write(self, path: Path, earlier: Path) -> None:
        """Write what `earlier` holds, if it exists, and what has been added since."""


class Table:
    """A CSV file. New `rows` are left out if an earlier batch has rows with the same first cell."""

    def __init__(self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> None:
        self.name = name
        self.header = header
        self.rows = list(rows)
        self._earlier_keys: set[str] = set()

    def read(self, path: Path) -> None:
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file)
            if next(rows) != [csv_cell(title) for title in self.header]:
                raise UserError(f"{path} has other columns than these predictions. {_CURE}")
            self._earlier_keys = {row[0] for row in rows}

    def write(self, path: Path, earlier: Path) -> None:
        rows = [row for row in self.rows if csv_cell(row[0]) not in self._earlier_keys]
        if earlier.exists():
            copyfile(earlier, path)
        else:
            rows.insert(0, self.header)
        with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(csv_text(rows))
        self.rows.clear()


class PredictionWriter(ABC):
    """Turns one task's predictions into files."""

    shared_files: Sequence[SharedFile] = ()
    photo_files: Sequence[str] = ()  # glob patterns; `PREDICTION_FILES` lists those of all writers
    main_file = ""  # what the user should look at; by default the folder

    @abstractmethod
    def add(self, prediction: Any, stage: Path, stem: str) -> None:
        """Write one photo's own files in `stage`, named by `stem`, and add its part to the shared files."""


class PredictionFolder:
    """A folder of predictions.

    Args:
        output: The folder.
        writer: What writes the files.
        maker: All that decides a photo's prediction: a digest of the `model`, and the options by name.
    """

    def __init__(self, output: OutputFolder, writer: PredictionWriter, maker: dict[str, object]) -> None:
        self._output = output
        self._writer = writer
        self._maker = maker
        self._photos: dict[str, Photo] = {}  # by the stem of their files
        self._earlier_stems: dict[str, list[str]] = defaultdict(list)  # by the photo's name
        self._taken_stems: set[str] = set()
        self._next_commit = 0.0

    def add(self, predictions: Iterable[tuple[Photo, Any]], overwrite: bool = False) -> Path:
        """Write the predictions, and return the file or folder to look at. Those before an error or Ctrl-C are kept."""
        shared_names = [file.name for file in self._writer.shared_files]
        self._output.require_free(PREDICTED_PHOTOS_FILE, *shared_names, *self._writer.photo_files)
        with self._output.locked():
            self._open([*PREDICTION_FILES, *shared_names], overwrite)
            # One photo's files are written while the model works on the next. Ctrl-C does not reach that thread.
            with self._output.writing("the predictions") as stage, ThreadPoolExecutor(1) as thread:
                writing: Future | None = None
                try:
                    for photo, prediction in predictions:
                        if writing:
                            writing.result()
                        writing = thread.submit(self._write, photo, self._stem_for(photo), prediction, stage)
                finally:
                    if writing:
                        writing.result()  # after an error there, the stage holds half a photo and must be dropped
                        thread.submit(self._commit, stage).result()
        if writing is None:
            raise UserError("There are no images to predict.")
        return self._output.path / self._writer.main_file

    def _open(self, patterns: list[str], overwrite: bool) -> None:
        """Refuse the folder, empty it, or read what earlier batches left in it."""
        output = self._output
        earlier = output.written(*patterns)
        if overwrite or not earlier:
            output.require_unchanged(earlier)
            output.remove(*patterns, PREDICTED_PHOTOS_FILE)
            return
        if not (output.path / PREDICTED_PHOTOS_FILE).exists():
            raise UserError(f"{output.path} holds predictions, but no record of the model that made them. {_CURE}")
        record = read_record(output.path / PREDICTED_PHOTOS_FILE)
        if differences := [f"`{key}`" for key, value in self._maker.items() if record["maker"].get(key) != value]:
            raise UserError(f"{output.path} holds predictions that were made with another {some(differences)}. {_CURE}")
        for stem, (name, checksum) in record["photos"].items():
            self._photos[stem] = Photo(name, checksum)
            self._earlier_stems[name].append(stem)
            self._taken_stems.add(stem.casefold())
        for file in self._writer.shared_files:
            if (output.path / file.name).exists():
                file.read(output.path / file.name)

    def _stem_for(self, photo: Photo) -> str:
        if photo.name not in self._earlier_stems:
            return take_stem(photo.name, self._taken_stems)
        for stem in self._earlier_stems[photo.name]:
            if self._photos[stem] == photo:
                return stem
        raise UserError(f"{self._output.path} holds the prediction for another photo named {photo.name}. {_CURE}")

    def _write(self, photo: Photo, stem: str, prediction: Any, stage: Path) -> None:
        self._writer.add(prediction, stage, stem)
        self._photos[stem] = photo
        if time.monotonic() >= self._next_commit:
            self._commit(stage)

    def _commit(self, stage: Path) -> None:
        """Move the latest photos' files into the folder, together with tables that list them."""
        started = time.monotonic()
        write_record(stage / PREDICTED_PHOTOS_FILE, {"maker": self._maker, "photos": self._photos})
        for file in self._writer.shared_files:
            file.write(stage / file.name, self._output.path / file.name)
        seconds = time.monotonic() - started
        self._output.take(stage)
        self._next_commit = time.monotonic() + seconds / _TABLES_SHARE
