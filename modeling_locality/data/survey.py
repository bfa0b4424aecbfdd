"""Reading every record once before it is needed, so that a fault is a message now and not a crash later."""

import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import torch.distributed as dist
from tqdm.auto import tqdm

from ..core.errors import UserError
from .decoding.masks import count_values, mask_name, mask_values, open_mask
from .decoding.photos import is_turned, open_image, upright
from .records import Record, Records, RecordStream, Source

STREAM_SAMPLE = 256  # a stream cannot be read twice cheaply, so only its start is checked
_CHUNK = 64


@dataclass
class Survey:
    """What one split holds. Its size grows with the faults and distinct values, not with the images."""

    faults: dict[int, str] = field(default_factory=dict)  # by the record's index
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # (width, height)
    labels: Counter[str] = field(default_factory=Counter)
    pixels: Counter[int] = field(default_factory=Counter)  # by mask value
    first_file: dict[int, str] = field(default_factory=dict)  # by mask value
    num_turned: int = 0

    def merge(self, other: "Survey") -> "Survey":
        self.faults |= other.faults
        self.sizes.update(other.sizes)
        self.labels.update(other.labels)
        self.pixels.update(other.pixels)
        self.first_file = other.first_file | self.first_file
        self.num_turned += other.num_turned
        return self


def all_faults(source: Source, surveys: Iterable[Survey]) -> list[str]:
    """What was wrong with finding the files, and then with reading them."""
    return [*source.bad_files, *(fault for survey in surveys for fault in survey.faults.values())]


@dataclass(kw_only=True, frozen=True)
class Surveyor:
    target: str | None  # "label", "mask", or None when only the photos matter
    decode_photos: bool = True
    ignore_exif: bool = False
    by_color: bool = False
    collective: bool = False  # every process calls it together

    def _inspect(self, record: Record, survey: Survey) -> None:
        if self.target == "label" and record.label is None:
            raise UserError(f"{record.name} has no label")
        photo = open_image(record.image, record.name) if self.decode_photos else None
        turned = photo is not None and is_turned(photo) and not self.ignore_exif
        size = None if photo is None else (upright(photo) if turned else photo).size
        if self.target == "mask":
            name, mask = mask_name(record), open_mask(record)
            try:
                values = mask_values(mask, self.by_color)
            except UserError as error:
                raise UserError(f"{name}: {error}") from error
            if size and size != values.shape[::-1]:
                hint = " (it matches the photo before its EXIF rotation: give `--ignore_exif`)"
                raise UserError(
                    f"{record.name} is {size[0]}x{size[1]} but its mask is {values.shape[1]}x{values.shape[0]}"
                    + (hint if turned and size == values.shape else "")
                )
            counts = count_values(values)
            survey.pixels.update(counts)
            survey.first_file = dict.fromkeys(counts, name) | survey.first_file
        if size:
            survey.sizes[size] += 1
        if record.label is not None:
            survey.labels[record.label] += 1
        survey.num_turned += turned

    def _survey_chunk(self, records: Records, indices: Iterable[int]) -> Survey:
        assert not isinstance(records, RecordStream)
        survey = Survey()
        for index in indices:
            try:
                self._inspect(records[index], survey)
            except UserError as error:
                survey.faults[index] = str(error)
        return survey

    def __call__(self, records: Records, name: str) -> Survey:
        """When collective, each process reads its share, and all get the whole result."""
        if isinstance(records, RecordStream):
            records = list(islice(records, STREAM_SAMPLE))
        rank, world = (dist.get_rank(), dist.get_world_size()) if self.collective and dist.is_initialized() else (0, 1)
        indices = range(len(records))
        chunks = [indices[start : start + _CHUNK] for start in indices[::_CHUNK]][rank::world]
        survey = Survey()
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
        try:
            parts = pool.map(partial(self._survey_chunk, records), chunks)
            for part in tqdm(parts, f"Checking {name}", len(chunks), leave=False, delay=2, disable=rank > 0 or None):
                survey.merge(part)
        finally:
            pool.shutdown(cancel_futures=True)
        if world == 1:
            return survey
        shares: list[Survey] = [survey] * world
        dist.all_gather_object(shares, survey)
        total = Survey()
        for share in shares:
            total.merge(share)
        return total
