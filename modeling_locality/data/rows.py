"""Torch data sets of decoded rows: `{"image", "name"}` with `"label"` or `"mask"`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from ..core.errors import UserError
from .decoding.masks import MaskFormat
from .decoding.photos import Intensity, read_photo
from .records import Record, Records, RecordStream
from .splitting import limit

CACHE_BYTES = 2**28
_SMALL_IMAGE_BYTES = 3 * 128 * 128  # decoding larger ones costs little beside the model's own work on them
_ROW_OVERHEAD_BYTES = 1024
_SHUFFLE_BUFFER = 2000

Row = dict[str, Any]


@dataclass(kw_only=True, frozen=True)
class Decoder:
    """Record -> row. The image is (3, height, width) uint8, and a mask is (height, width) class ids."""

    label_ids: Mapping[str, int] | None = None
    mask_format: MaskFormat | None = None
    ignore_exif: bool = False
    intensity: Intensity | None = None

    def __call__(self, record: Record) -> Row:
        row: Row = {"image": read_photo(record, self.ignore_exif, self.intensity), "name": record.name}
        if self.label_ids is not None:
            if record.label is None or record.label not in self.label_ids:
                raise UserError(f"{record.name} has the label {record.label!r}, which is not one of the classes.")
            row["label"] = self.label_ids[record.label]
        if self.mask_format is not None:
            row["mask"] = self.mask_format.read(record)
            if row["mask"].shape != row["image"].shape[1:]:
                raise UserError(f"{record.name} and its mask differ in size.")
        return row


class ImageRows(Dataset):
    """Rows by index. Small images are decoded once, until a fixed memory budget is spent."""

    def __init__(self, records: Sequence[Record], decode: Decoder) -> None:
        self.records, self.decode = records, decode
        self._cache: dict[int, Row] = {}
        self._room = CACHE_BYTES

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Row:
        row = self._cache.get(index)
        if row is None:
            row = self.decode(self.records[index])
            size = row["image"].nbytes + (row["mask"].nbytes if "mask" in row else 0)
            if size <= _SMALL_IMAGE_BYTES and self._room > 0:
                self._room -= size + _ROW_OVERHEAD_BYTES
                self._cache[index] = row
        return dict(row)

    def __getstate__(self) -> dict[str, object]:
        """A worker that is not forked starts with an empty cache. Sending one takes a file descriptor per tensor."""
        return vars(self) | {"_cache": {}, "_room": CACHE_BYTES}

    def fill_cache(self) -> None:
        """Decode ahead. Forked workers start anew each epoch, and only inherit what is cached before they do."""
        for index in range(len(self)):
            self[index]
            if index not in self._cache:
                return


class ImageStream(IterableDataset):
    """Rows of a streamed data set. `datasets` divides its shards among the loader's workers."""

    def __init__(self, records: RecordStream, decode: Decoder, skip_bad_files: bool = False) -> None:
        self.records, self.decode, self.skip_bad_files = records, decode, skip_bad_files

    def part(self, rank: int, world_size: int, seed: int | None = None) -> "ImageStream":
        """One process's share, shuffled if there is a seed."""
        part = copy.copy(self)
        part.records = RecordStream(share_of_stream(self.records.rows, rank, world_size, seed), self.records.to_record)
        return part

    def __iter__(self) -> Iterator[Row]:
        for record in self.records:
            try:
                yield self.decode(record)
            except UserError:
                if not self.skip_bad_files:
                    raise


def share_of_stream(rows: Any, rank: int, world_size: int, seed: int | None) -> Any:
    """The same for a `datasets.IterableDataset`. Shares are disjoint, and together hold every row once."""
    from datasets.distributed import split_dataset_by_node

    if seed is not None:
        # Reading several shards at once would merge them, and leave fewer to share among ranks and workers.
        rows = rows.shuffle(seed=seed, buffer_size=_SHUFFLE_BUFFER, max_buffer_input_shards=1)
    return split_dataset_by_node(rows, rank, world_size) if world_size > 1 else rows


Rows = ImageRows | ImageStream


def with_intensity(rows: Rows, intensity: Intensity) -> Rows:
    skip_bad_files = isinstance(rows, ImageStream) and rows.skip_bad_files
    return as_rows(rows.records, replace(rows.decode, intensity=intensity), skip_bad_files)


def as_rows(records: Records, decode: Decoder, skip_bad_files: bool = False) -> Rows:
    if isinstance(records, RecordStream):
        return ImageStream(records, decode, skip_bad_files)
    return ImageRows(records, decode)


def sample_of(rows: Rows, count: int) -> Rows:
    """Return a fixed random subset, or the rows themselves if they are no more."""
    records = limit(rows.records, count)
    skip_bad_files = isinstance(rows, ImageStream) and rows.skip_bad_files
    return rows if records is rows.records else as_rows(records, rows.decode, skip_bad_files)
