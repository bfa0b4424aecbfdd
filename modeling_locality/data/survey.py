"""Reads every record once before training, so that a bad file gives a message now and not a crash later."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from tqdm.auto import tqdm

from ..core.devices import usable_cores
from ..core.errors import UserError, some
from ..core.progress import batched
from ..transforms.image_files import turn
from ..transforms.photos import open_pixels
from .decoding.masks import NO_MASK, count_values, mask_name, no_data_values, palette_entries, record_mask
from .decoding.photos import upright_size
from .decoding.sensors import SensorSurvey
from .hashing import hash_file, hash_pixels, hash_values, short_hash
from .options import DataOptions
from .records import Record, Records, RecordStream, Source

STREAM_SAMPLE = 256  # a stream cannot be read twice cheaply, so only this many of its records are checked
_RECORDS_PER_TASK = 64
_SENSOR_SAMPLE = 64
_MAX_PALETTE_ENTRIES = 4096


class Photo(NamedTuple):
    """The hashes of one record."""

    name: str
    file: str
    pixels: str  # the same as `file` if the photo was not decoded
    labelled: str  # of the file together with its label or mask

    def is_among(self, hashes: Container[str]) -> bool:
        return self.file in hashes or self.pixels in hashes


@dataclass
class Survey:
    """Counts of what some records hold. Only `photos` and `faults` grow with the number of records."""

    faults: dict[int, str] = field(default_factory=dict)  # the message for each unusable record, by its index
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # photos by (width, height)
    labels: Counter[str] = field(default_factory=Counter)
    pixels: Counter[int] = field(default_factory=Counter)  # by mask value
    first_file: dict[int, str] = field(default_factory=dict)  # the first mask that holds each value
    uniform_masks: Counter[int | None] = field(default_factory=Counter)  # masks by their only value, or None
    no_data: set[int] = field(default_factory=set)  # the mask values that GeoTIFF files declare as no data
    palette_entries: dict[tuple[int, int], str] = field(default_factory=dict)  # the first mask with (index, colour)
    skips_indices: bool = False  # whether a palette mask does, which never happens if its palette was made for it alone
    sensors: SensorSurvey = field(default_factory=SensorSurvey)
    photos: dict[int, Photo] = field(default_factory=dict)  # by the record's index, so a total of splits lacks some
    num_rotated: int = 0  # photos that their EXIF tag rotates or flips
    by_color: bool = False  # whether palette masks were counted by their colours, and not by their indices

    @classmethod
    def total(cls, surveys: Iterable["Survey"]) -> "Survey":
        total = cls()
        for survey in surveys:
            total.faults |= survey.faults
            total.sizes.update(survey.sizes)
            total.labels.update(survey.labels)
            total.pixels.update(survey.pixels)
            total.first_file = survey.first_file | total.first_file
            total.uniform_masks.update(survey.uniform_masks)
            total.no_data |= survey.no_data
            if len(total.palette_entries) < _MAX_PALETTE_ENTRIES:
                total.palette_entries = survey.palette_entries | total.palette_entries
            total.skips_indices |= survey.skips_indices
            total.sensors.merge(survey.sensors)
            total.photos |= survey.photos
            total.num_rotated += survey.num_rotated
            total.by_color |= survey.by_color
        return total

    def fingerprint(self) -> str:
        """Return a hash of all the photos with their labels. Their names and their order do not count."""
        return short_hash(" ".join(sorted(photo.labelled for photo in self.photos.values())).encode())

    def photo_hashes(self) -> frozenset[str]:
        return frozenset(itertools.chain.from_iterable((photo.file, photo.pixels) for photo in self.photos.values()))

    def indices_among(self, hashes: Container[str]) -> set[int]:
        """Return the indices of the records whose photo has one of these hashes."""
        return {index for index, photo in self.photos.items() if photo.is_among(hashes)}


def shared_photos(surveys: Mapping[str, Survey]) -> list[str]:
    notices = []
    for first, second in itertools.combinations(surveys, 2):
        names = {photo.pixels: photo.name for photo in surveys[first].photos.values()}
        theirs = surveys[second].photos.values()
        pairs = sorted(f"{names[photo.pixels]} and {photo.name}" for photo in theirs if photo.pixels in names)
        if pairs and not ("train" in first and "train" in second):  # VOC's `trainaug` includes its `train`
            notices.append(
                f"{len(pairs)} photos are the same in the {first} and the {second} split: {some(pairs, 3, '; ')}."
            )
    return notices


def all_faults(source: Source, surveys: Mapping[str, Survey]) -> list[str]:
    """Return the messages about files that could not be paired, and then about those that could not be read."""
    return [*source.bad_files, *itertools.chain.from_iterable(survey.faults.values() for survey in surveys.values())]


def unlabeled_advice(faults: Iterable[str]) -> str:
    if not any(fault.endswith(NO_MASK) for fault in faults):
        return ""
    return "\nTo also train on the photos that have no mask, give their folder as `--unlabeled_data`."


@dataclass(frozen=True)
class Surveyor:
    """Surveys a split on several threads."""

    options: DataOptions
    target: str | None = None  # "label", "mask", "photo", or None if the photos need no hashes
    by_color: bool = False
    distributed: bool = False  # whether all processes call it together, to read a share each and get the whole result

    def __call__(self, records: Records, name: str) -> Survey:
        if isinstance(records, RecordStream):
            records = list(itertools.islice(records, STREAM_SAMPLE))
        is_shared = self.distributed and dist.is_initialized()
        rank = dist.get_rank() if is_shared else 0
        world_size = dist.get_world_size() if is_shared else 1
        tasks = list(batched(range(len(records)), _RECORDS_PER_TASK))[rank::world_size]
        pool = ThreadPoolExecutor(min(16, usable_cores()))
        try:
            parts = pool.map(partial(self._survey, records), tasks)
            bar = tqdm(parts, f"Checking {name}", len(tasks), leave=False, delay=2, disable=rank > 0 or None)
            survey = Survey.total(bar)
        finally:
            pool.shutdown(cancel_futures=True)
        if not self.options.check_data and rank == 0:  # the intensity window needs some photos even so
            for record in records[:: 1 + len(records) // _SENSOR_SAMPLE]:
                with suppress(UserError):
                    survey.sensors.add(open_pixels(record.image, record.name)[0], record.name, self.options.bands)
        if world_size == 1:
            return survey
        shares = [survey] * world_size
        dist.all_gather_object(shares, survey)
        return Survey.total(shares)

    def _survey(self, records: Sequence[Record], indices: Iterable[int]) -> Survey:
        survey = Survey(by_color=self.by_color)
        for index in indices:
            try:
                self._add_record(records[index], index, survey)
            except UserError as error:
                survey.faults[index] = str(error)
        return survey

    def _add_record(self, record: Record, index: int, survey: Survey) -> None:
        if self.target == "label" and record.label is None:
            raise UserError(f"{record.name} has no label")
        size = pixel_hash = None
        is_rotated = False
        if self.options.check_data:
            pixels, orientation = open_pixels(record.image, record.name)
            survey.sensors.add(pixels, record.name, self.options.bands)
            is_rotated = orientation > 1 and not self.options.ignore_exif
            size = upright_size(pixels, orientation, self.options.ignore_exif)
            if self.target is not None:
                pixels = turn(pixels, orientation) if is_rotated else pixels  # `predict` writes upright copies
                pixel_hash = hash_pixels(pixels)
            del pixels  # frees the photo's memory before the mask is decoded
        label = record.label
        if self.target == "mask":
            size, label = self._add_mask(record, size, is_rotated, survey)
        if self.target is not None:
            file_hash = hash_file(record.image, record.name)
            labelled = short_hash(ascii((file_hash, label)).encode())
            survey.photos[index] = Photo(record.name, file_hash, pixel_hash or file_hash, labelled)
        if size:
            survey.sizes[size] += 1
        if record.label is not None:
            survey.labels[record.label] += 1
        survey.num_rotated += is_rotated

    def _add_mask(self, record: Record, size: tuple | None, is_rotated: bool, survey: Survey) -> tuple[tuple, str]:
        """Count a mask's values, and return its (width, height) and hash. It must have the photo's `size`, if known."""
        values, picture = record_mask(record, self.by_color, self.options.is_sparse)
        height, width = values.shape
        if size and size != (width, height):
            message = f"{record.name} is {size[0]}x{size[1]} but its mask is {width}x{height}"
            if is_rotated and size == (height, width):
                message += " (it matches the photo before its EXIF rotation: give `--ignore_exif`)"
            raise UserError(message)
        counts = count_values(values)
        survey.pixels.update(counts)
        survey.first_file = dict.fromkeys(counts, mask_name(record)) | survey.first_file
        survey.uniform_masks[min(counts) if len(counts) == 1 else None] += 1
        survey.no_data |= no_data_values(picture, values) & counts.keys()
        entries = [] if self.by_color else palette_entries(picture, counts)
        survey.palette_entries = dict.fromkeys(entries, mask_name(record)) | survey.palette_entries
        survey.skips_indices |= bool(entries) and max(counts) >= len(counts)
        return (width, height), hash_values(values)
