"""Reads every record once before training, so that a bad file gives a message now and not a crash later."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b

import numpy as np
import torch.distributed as dist
from PIL import Image
from tqdm.auto import tqdm

from ..core.devices import usable_cores
from ..core.errors import UserError, some
from ..core.progress import batched
from ..models.image_modes import Pixels, is_deep
from ..transforms.image_files import turn
from ..transforms.photos import open_pixels
from .decoding.masks import NO_MASK, count_values, mask_name, no_data_values, palette_entries, record_mask
from .decoding.photos import upright_size
from .decoding.sensors import SensorSurvey
from .options import DataOptions
from .records import Record, Records, RecordStream, Source

STREAM_SAMPLE = 256  # a stream cannot be read twice cheaply, so only this many of its records are checked
_RECORDS_PER_TASK = 64
_SENSOR_SAMPLE = 64
_MAX_PALETTE_ENTRIES = 4096
_FINGERPRINT_SIDE = 128


@dataclass
class Survey:
    """Counts of what some records hold. Only `fingerprints` and `faults` grow with the number of records."""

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
    fingerprints: dict[bytes, str] = field(default_factory=dict)  # each photo's name, by a hash of its pixels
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
            total.fingerprints |= survey.fingerprints
            total.num_rotated += survey.num_rotated
            total.by_color |= survey.by_color
        return total


def fingerprint_pixels(pixels: Pixels) -> bytes:
    """Return a hash that is equal for equal pixels, in whatever lossless format they are stored."""
    if isinstance(pixels, Image.Image) and not is_deep(pixels):
        if pixels.mode != "RGB":
            pixels = pixels.convert("RGB")
        pixels = np.asarray(pixels.reduce(1 + max(pixels.size) // _FINGERPRINT_SIDE))
    return blake2b(np.ascontiguousarray(pixels).data, digest_size=8).digest()


def shared_photos(surveys: Mapping[str, Survey]) -> list[str]:
    notices = []
    for first, second in itertools.combinations(surveys, 2):
        ours = surveys[first].fingerprints
        theirs = surveys[second].fingerprints
        pairs = sorted(f"{ours[key]} and {theirs[key]}" for key in ours.keys() & theirs.keys())
        if pairs and not ("train" in first and "train" in second):  # VOC's `trainaug` includes its `train`
            notices.append(
                f"{len(pairs)} photos are the same in the {first} and the {second} split, which flatters the score: "
                f"{some(pairs, 3, '; ')}."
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
    target: str | None = None  # "label", "mask", "fingerprint", or None if the photos only need to be readable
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
                self._add_record(records[index], survey)
            except UserError as error:
                survey.faults[index] = str(error)
        return survey

    def _add_record(self, record: Record, survey: Survey) -> None:
        if self.target == "label" and record.label is None:
            raise UserError(f"{record.name} has no label")
        size = None
        is_rotated = False
        if self.options.check_data:
            pixels, orientation = open_pixels(record.image, record.name)
            survey.sensors.add(pixels, record.name, self.options.bands)
            is_rotated = orientation > 1 and not self.options.ignore_exif
            size = upright_size(pixels, orientation, self.options.ignore_exif)
            if self.target is not None:
                pixels = turn(pixels, orientation) if is_rotated else pixels  # `predict` writes upright copies
                survey.fingerprints[fingerprint_pixels(pixels)] = record.name
            del pixels  # frees the photo's memory before the mask is decoded
        if self.target == "mask":
            size = self._add_mask(record, size, is_rotated, survey)
        if size:
            survey.sizes[size] += 1
        if record.label is not None:
            survey.labels[record.label] += 1
        survey.num_rotated += is_rotated

    def _add_mask(self, record: Record, size: tuple | None, is_rotated: bool, survey: Survey) -> tuple[int, int]:
        """Count a mask's values, and return its (width, height), which must be the photo's `size` if that is known."""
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
        if self.options.follow_descriptions:
            survey.no_data |= no_data_values(picture, values) & counts.keys()
        entries = [] if self.by_color else palette_entries(picture, counts)
        survey.palette_entries = dict.fromkeys(entries, mask_name(record)) | survey.palette_entries
        survey.skips_indices |= bool(entries) and max(counts) >= len(counts)
        return width, height
