"""Torch data sets of decoded rows. A row has an `image` and a `name`, and may have a `label` or a `mask`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from ..core.errors import UserError
from ..transforms.photos import Intensity
from .decoding.masks import MaskFormat
from .decoding.photos import read_photo
from .records import Record, Records, RecordStream
from .splitting import SHARDS_AT_ONCE, limit

CACHE_BYTES = 2**28
_MAX_CACHED_ROW_BYTES = 3 * 128 * 128  # decoding a larger image costs little beside the model's own work on it
_ROW_OVERHEAD_BYTES = 1024
_SHUFFLE_BUFFER = 2000

Row = dict[str, Any]  # the Trainer and users' own data sets add keys of their own


@dataclass(kw_only=True, frozen=True)
class Decoder:
    """Turns a record into a row, whose image is (3, height, width) uint8 and whose mask is (height, width) ids."""

    label_ids: Mapping[str, int] | None = None
    mask_format: MaskFormat | None = None
    ignore_exif: bool = False
    intensity: Intensity | None = None

    def __call__(self, record: Record) -> Row:
        row: Row = {"image": read_photo(record, self.ignore_exif, self.intensity), "name": record.name}
        if isinstance(record.image, str):
            row["photo_path"] = Path(record.image)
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
    """A map-style data set of rows. It caches small images, up to `CACHE_BYTES` in all."""

    skip_bad_files = False  # bad records were removed when the split was checked

    def __init__(self, records: Sequence[Record], decode: Decoder) -> None:
        self.records = records
        self.decode = decode
        self._cache: dict[int, Row] = {}
        self._free_bytes = CACHE_BYTES

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        row = self._cache.get(index)
        if row is None:
            row = self.decode(self.records[index])
            size = sum(row[key].nbytes for key in ("image", "mask") if key in row)
            if size <= _MAX_CACHED_ROW_BYTES and self._free_bytes > 0:
                self._free_bytes -= size + _ROW_OVERHEAD_BYTES
                self._cache[index] = row
        return dict(row)

    def __getstate__(self) -> dict[str, object]:
        """Leave the cache out of a pickle, since sending it to a worker would take a file descriptor per tensor."""
        return vars(self) | {"_cache": {}, "_free_bytes": CACHE_BYTES}

    def fill_cache(self) -> None:
        """Decode rows until the cache is full. Workers are forked anew each epoch, and would lose their own caches."""
        for index, _ in enumerate(self):
            if index not in self._cache:
                return


@dataclass(eq=False)
class ImageStream(IterableDataset):
    """The rows of a streamed data set. `datasets` divides its shards among the loader's workers."""

    records: RecordStream
    decode: Decoder
    skip_bad_files: bool = False

    def part(self, rank: int, world_size: int, seed: int | None = None) -> "ImageStream":
        """Return one process's share of the rows, shuffled if there is a seed."""
        share = share_of_stream(self.records.rows, rank, world_size, seed)
        return replace(self, records=replace(self.records, rows=share))

    def __iter__(self) -> Iterator[Row]:
        for record in self.records:
            try:
                yield self.decode(record)
            except UserError:
                if not self.skip_bad_files:
                    raise


def share_of_stream(rows: Any, rank: int, world_size: int, seed: int | None) -> Any:
    """Return one process's share of a `datasets.IterableDataset`. Together, the shares hold every row once."""
    from datasets.distributed import split_dataset_by_node

    if seed is not None:
        rows = rows.shuffle(seed=seed, buffer_size=_SHUFFLE_BUFFER, max_buffer_input_shards=SHARDS_AT_ONCE)
    return split_dataset_by_node(rows, rank, world_size) if world_size > 1 else rows


Rows = ImageRows | ImageStream


def as_rows(records: Records, decode: Decoder, skip_bad_files: bool = False) -> Rows:
    if isinstance(records, RecordStream):
        return ImageStream(records, decode, skip_bad_files)
    return ImageRows(records, decode)


def with_decoding(rows: Rows, **changes: Any) -> Rows:
    return as_rows(rows.records, replace(rows.decode, **changes), rows.skip_bad_files)


def sample_of(rows: Rows, count: int) -> Rows:
    """Return a fixed random subset of `count` rows, or the rows themselves if there are no more than that."""
    records = limit(rows.records, count)
    return rows if records is rows.records else as_rows(records, rows.decode, rows.skip_bad_files)
