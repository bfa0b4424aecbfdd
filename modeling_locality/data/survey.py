"""Reading every record once before it is needed, so that a fault is a message now and not a crash later."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from hashlib import blake2b
from itertools import islice

import numpy as np
import torch.distributed as dist
from PIL import Image
from tqdm.auto import tqdm

from ..core.devices import usable_cores
from ..core.errors import UserError, some
from ..models.image_modes import Pixels, is_deep
from .decoding.masks import count_values, mask_name, palette_colors, record_mask
from .decoding.palettes import PaletteSurvey
from .decoding.photos import open_pixels, size_of
from .decoding.sensors import SensorSurvey
from .records import Record, Records, RecordStream, Source

STREAM_SAMPLE = 256  # a stream cannot be read twice cheaply, so only its start is checked
_CHUNK = 64
_SENSOR_SAMPLE = 64
_FINGERPRINT_SIDE = 128


@dataclass
class Survey:
    """What one split holds. It keeps a fingerprint of each photo, and otherwise only faults and distinct values."""

    faults: dict[int, str] = field(default_factory=dict)  # by the record's index
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # (width, height)
    labels: Counter[str] = field(default_factory=Counter)
    pixels: Counter[int] = field(default_factory=Counter)  # by mask value
    first_file: dict[int, str] = field(default_factory=dict)  # by mask value
    palettes: PaletteSurvey = field(default_factory=PaletteSurvey)
    sensors: SensorSurvey = field(default_factory=SensorSurvey)
    fingerprints: dict[bytes, str] = field(default_factory=dict)  # to the photo's name
    num_turned: int = 0

    def merge(self, other: "Survey") -> "Survey":
        self.faults |= other.faults
        self.sizes.update(other.sizes)
        self.labels.update(other.labels)
        self.pixels.update(other.pixels)
        self.first_file = other.first_file | self.first_file
        self.palettes.merge(other.palettes)
        self.sensors.merge(other.sensors)
        self.fingerprints |= other.fingerprints
        self.num_turned += other.num_turned
        return self


def _fingerprint(pixels: Pixels) -> bytes:
    """Equal for equal pixels, in whatever lossless format they are stored."""
    if isinstance(pixels, Image.Image) and not is_deep(pixels):
        if pixels.mode != "RGB":
            pixels = pixels.convert("RGB")
        pixels = np.asarray(pixels.reduce(1 + max(pixels.size) // _FINGERPRINT_SIDE))
    return blake2b(np.ascontiguousarray(pixels).data, digest_size=8).digest()


def shared_photos(surveys: Mapping[str, Survey]) -> list[str]:
    """Return a notice for each two splits that hold the same photo."""
    notices = []
    for (first, one), (second, other) in itertools.combinations(surveys.items(), 2):
        keys = one.fingerprints.keys() & other.fingerprints.keys()
        pairs = sorted(f"{one.fingerprints[key]} and {other.fingerprints[key]}" for key in keys)
        if pairs:
            notices.append(
                f"{len(pairs)} photos are the same in the {first} and the {second} split, which flatters the score: "
                f"{some(pairs, 3, '; ')}."
            )
    return notices


def all_faults(source: Source, surveys: Iterable[Survey]) -> list[str]:
    """What was wrong with finding the files, and then with reading them."""
    return [*source.bad_files, *(fault for survey in surveys for fault in survey.faults.values())]


@dataclass(kw_only=True, frozen=True)
class Surveyor:
    target: str | None  # "label", "mask", or None when only the photos matter
    decode_photos: bool = True
    ignore_exif: bool = False
    by_color: bool = False
    bands: Sequence[int] | None = None
    collective: bool = False  # every process calls it together

    def _inspect_mask(self, record: Record, size: tuple[int, int] | None, is_turned: bool, survey: Survey) -> None:
        values, picture = record_mask(record, self.by_color)
        if size and size != values.shape[::-1]:
            hint = " (it matches the photo before its EXIF rotation: give `--ignore_exif`)"
            raise UserError(
                f"{record.name} is {size[0]}x{size[1]} but its mask is {values.shape[1]}x{values.shape[0]}"
                + (hint if is_turned and size == values.shape else "")
            )
        if size is None:  # the photo was not decoded
            survey.sizes[values.shape[1], values.shape[0]] += 1
        counts, name = count_values(values), mask_name(record)
        survey.pixels.update(counts)
        survey.first_file = dict.fromkeys(counts, name) | survey.first_file
        if not self.by_color:
            survey.palettes.add(palette_colors(picture, counts), name)

    def _inspect(self, record: Record, survey: Survey) -> None:
        if self.target == "label" and record.label is None:
            raise UserError(f"{record.name} has no label")
        size, is_turned = None, False
        if self.decode_photos:
            pixels, orientation = open_pixels(record.image, record.name)
            survey.sensors.add(pixels, record.name, self.bands)
            is_turned, size = orientation > 1 and not self.ignore_exif, size_of(pixels)
            size = (size[1], size[0]) if is_turned and orientation > 4 else size
            if self.target is not None:
                survey.fingerprints[_fingerprint(pixels)] = record.name
            del pixels  # before the mask is decoded
        if self.target == "mask":
            self._inspect_mask(record, size, is_turned, survey)
        if size:
            survey.sizes[size] += 1
        if record.label is not None:
            survey.labels[record.label] += 1
        survey.num_turned += is_turned

    def _sample_sensors(self, records: Sequence[Record], survey: Survey) -> None:
        """The intensity window needs some photos, even where they are not checked."""
        for index in range(0, len(records), 1 + len(records) // _SENSOR_SAMPLE):
            with suppress(UserError):
                record = records[index]
                survey.sensors.add(open_pixels(record.image, record.name)[0], record.name, self.bands)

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
        pool = ThreadPoolExecutor(min(16, usable_cores()))
        try:
            parts = pool.map(partial(self._survey_chunk, records), chunks)
            for part in tqdm(parts, f"Checking {name}", len(chunks), leave=False, delay=2, disable=rank > 0 or None):
                survey.merge(part)
        finally:
            pool.shutdown(cancel_futures=True)
        if not self.decode_photos and rank == 0:
            self._sample_sensors(records, survey)
        if world == 1:
            return survey
        shares: list[Survey] = [survey] * world
        dist.all_gather_object(shares, survey)
        total = Survey()
        for share in shares:
            total.merge(share)
        return total


def survey_by_color(total: Survey, splits: Mapping[str, Records], surveyor: Surveyor) -> None:
    """Count the masks' values again, by their palettes' colours."""
    again = replace(surveyor, target="mask", decode_photos=False, by_color=True)
    colors = reduce(Survey.merge, (again(records, name) for name, records in splits.items()), Survey())
    total.pixels, total.first_file = colors.pixels, colors.first_file
