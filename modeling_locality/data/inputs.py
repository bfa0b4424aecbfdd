"""The one door for images: rows and batches from whatever a function was given."""

import logging
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..core.errors import UserError
from ..core.progress import batched
from ..core.storage import Json
from ..models import LocalityImageProcessor
from ..models.image_modes import is_deep
from .decoding.photos import PHOTO_SUFFIXES, Intensity, as_rgb_tensor
from .decoding.sensors import SensorSurvey, settle_intensity
from .loading import find_photos
from .options import DataOptions
from .records import printable
from .rows import ImageRows, ImageStream, Row, Rows, with_intensity
from .splitting import subset_indices

logger = logging.getLogger(__name__)

DEMO_PHOTOS = "demo:photos"

# A Hub id, folder or zip; one image or a list of them (PIL, path or array); a Dataset; or ready `pixel_values`.
ImageInput = Any


class Batch(NamedTuple):
    pixel_values: Tensor
    names: list[str]
    labels: list[int | None]
    sizes: Sequence[tuple[int, int] | None] = ()  # each photo's own (height, width); None for ready `pixel_values`


@dataclass
class Images:
    """Images in any of the forms that a row may have. Going through them gives rows of one form.

    Such a row has a `name`, a `label` that may be None, and either ready `pixel_values` or a uint8 `image`.
    """

    rows: Any
    description: str = "the given images"
    limit: int | None = None
    notices: list[str] = field(default_factory=list)
    ignore_exif: bool = False
    intensity: Intensity = field(default_factory=Intensity)
    sensors: SensorSurvey = field(default_factory=SensorSurvey)
    place: str | None = None  # what `--data` would be given for them

    @property
    def count(self) -> int | None:
        return min(len(self.rows), self.limit or len(self.rows)) if isinstance(self.rows, Sized) else None

    def for_model(self, processor: LocalityImageProcessor | None, choose_window: bool = True) -> "Images":
        """Return these images with their intensity settled: as given, as the model was trained, or by their values."""
        intensity, notices = settle_intensity(self.sensors, self.intensity, Intensity.of(processor), choose_window)
        for notice in notices:
            logger.warning(notice)
        rows = self.rows
        if isinstance(rows, _JoinedRows):
            rows = _JoinedRows(rows.places, [with_intensity(each, intensity) for each in rows.sources])
        elif isinstance(rows, ImageRows | ImageStream):
            rows = with_intensity(rows, intensity)
        return replace(self, rows=rows, intensity=intensity, notices=[*self.notices, *notices])

    def replayable(self) -> "Images":
        """Return images that can be gone through several times, which a generator's cannot."""
        return replace(self, rows=_Spooled(islice(self.rows, self.limit))) if isinstance(self.rows, Iterator) else self

    def _indexed(self) -> Iterable[tuple[int, object]]:
        if isinstance(self.rows, Sized) and hasattr(self.rows, "__getitem__"):
            return ((index, self.rows[index]) for index in subset_indices(len(self.rows), self.limit).tolist())
        return islice(enumerate(self.rows), self.limit)

    def __iter__(self) -> Iterator[Row]:
        for index, given in self._indexed():
            fields = _fields_of(given)
            row: Row = {"name": str(fields.get("name", index)), "label": _label(fields)}
            if "pixel_values" in fields:
                row["pixel_values"] = torch.as_tensor(fields["pixel_values"])
            else:
                row["image"] = as_rgb_tensor(fields["image"], self.ignore_exif, self.intensity)
            yield row

    def batches(self, processor: Callable[[], LocalityImageProcessor], batch_size: int) -> Iterator[Batch]:
        """Yield batches of `pixel_values`. `processor` is called for the image processor only if a row needs one."""

        def prepared(row: Row) -> Row:
            # One at a time, since photos at full size can be far larger than the batch that they become.
            if "image" in row:
                row["size"] = tuple(row["image"].shape[1:])
                row["pixel_values"] = processor()(row.pop("image"), return_tensors="pt").pixel_values[0]
            return row

        for rows in batched(map(prepared, self), batch_size):
            sizes = sorted({tuple(row["pixel_values"].shape) for row in rows})
            if len(sizes) > 1:
                raise UserError(f"All `pixel_values` must have one size; got {sizes}.")
            pixel_values = torch.stack([row["pixel_values"] for row in rows])
            names, labels, own_sizes = ([row.get(key) for row in rows] for key in ("name", "label", "size"))
            yield Batch(pixel_values, names, labels, own_sizes)  # type: ignore[arg-type]


class _Spooled:
    """What an iterator gave, kept in a temporary file and not in memory."""

    def __init__(self, rows: Iterator[object]) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115 (it closes with this object)
        weakref.finalize(self, self._file.close)
        for row in rows:
            pickle.dump(row, self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[object]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


def _fields_of(row: object) -> Mapping[str, Any]:
    if isinstance(row, str | os.PathLike):
        return {"image": row, "name": Path(row).name}
    if isinstance(row, Sequence) and len(row) == 2:  # torchvision's (image, label)
        return {**_fields_of(row[0]), "label": row[1]}
    if isinstance(row, Tensor) and row.is_floating_point():
        return {"pixel_values": row}
    if not isinstance(row, Mapping):
        return {"image": row}
    if "pixel_values" in row or "image" in row:
        return row
    image = next((value for value in row.values() if isinstance(value, Image.Image)), None)
    if image is None:
        raise UserError(f"A row needs an image or `pixel_values`; got the keys {list(row)}.")
    return {**row, "image": image}


def _label(row: Mapping[str, Any]) -> int | None:
    label = next((row[key] for key in ("label", "labels", "fine_label") if key in row), None)
    if isinstance(label, Tensor) and label.ndim == 0:
        label = label.item()
    return int(label) if isinstance(label, int | np.integer) and label >= 0 else None


class _JoinedRows:
    """The photos of several places, each once. A name starts with its folder's, since two may hold the same names."""

    def __init__(self, places: Sequence[str], sources: Sequence[Rows]) -> None:
        self.places, self.sources = places, sources

    def __iter__(self) -> Iterator[Row]:
        paths = [Path(place).expanduser().resolve() for place in self.places]
        folders = [path.parent if path.suffix.lower() in PHOTO_SUFFIXES else path for path in paths]
        seen: set[object] = set()
        for folder, prefix, rows in zip(folders, _distinct_ends(folders), self.sources, strict=True):
            for record in rows.records:
                key = Path(record.image).resolve() if isinstance(record.image, str) else (folder, record.name)
                if key not in seen:
                    seen.add(key)
                    yield {"image": rows.decode(record)["image"], "name": f"{printable(prefix)}/{record.name}"}


def _distinct_ends(folders: Sequence[Path]) -> list[str]:
    """Name each folder by as many of its last parts as tell it from the others."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(set(folders)):
        depth += 1
    return ["/".join(folder.parts[1:][-depth:]) or "." for folder in folders]


def _from_places(
    places: Sequence[str], part: str, max_images: int | None, reading: Json, trained: Intensity | None
) -> Images:
    if max_images is not None:
        reading = reading | {"max_eval_samples": max_images}
    loaded = [find_photos(DataOptions(data=place, **reading), part, trained) for place in places]
    found: Json = {
        "limit": max_images,
        "notices": [notice for each in loaded for notice in each.notices],
        "intensity": DataOptions(data="", **reading).intensity,
        "sensors": reduce(SensorSurvey.merge, (each.sensors for each in loaded), SensorSurvey()),
    }
    if len(places) > 1:
        return Images(_JoinedRows(places, [each.rows[part] for each in loaded]), **found)
    place, split = places[0], loaded[0].eval_name
    # A report gets passed on, so it names a folder without the path to it.
    description = Path(place).resolve().name if Path(place).exists() else place
    if split != "train" and place != DEMO_PHOTOS:
        description += f" ({split})"
    return Images(loaded[0].rows[part], description, place=place, **found)


def _survey_in_memory(images: object, bands: Sequence[int] | None) -> SensorSurvey:
    survey = SensorSurvey()
    for index, image in enumerate(images if isinstance(images, list | tuple | np.ndarray) else ()):
        # Only what is deep by its type: an ordinary photo that is still on the disk stays there.
        is_deep_array = isinstance(image, np.ndarray) and image.dtype in (np.uint16, np.int16) and image.ndim in (2, 3)
        if is_deep_array or (isinstance(image, Image.Image) and is_deep(image)):
            survey.add(image, f"Image {index}", bands)
    return survey


def _from_array(array: np.ndarray, has_bands: bool) -> object:
    has_channels_last = has_bands or array.shape[-1] in (1, 3, 4)
    if array.ndim == 2 or (array.ndim == 3 and has_channels_last):
        return [array]
    if array.ndim == 4 and not has_channels_last and array.dtype.kind == "f":
        return torch.from_numpy(array)  # `pixel_values`
    if array.ndim not in (3, 4) or (array.ndim == 3 and len(array) == 3):
        raise UserError(f"An array must be (height, width, channels), or a stack of those; got {array.shape}.")
    return array


def find_images(
    data: ImageInput,
    max_images: int | None = None,
    part: str = "eval",
    trained: Intensity | None = None,
    **reading: Any,
) -> Images:
    """Recognise what `data` is. Without it, take the three sample photos.

    Args:
        max_images: Use a fixed random subset of this size.
        part: Which splits of a data set to take, as in `load_photos`.
        trained: The bands of the model that will read them, without which images of many bands are refused.
        reading: Fields of `DataOptions`, for data that is given by name.
    """
    if max_images is not None and max_images < 1:
        raise UserError(f"`max_images` must be at least 1; got {max_images}.")
    if isinstance(data, Images):
        return data
    if data is None or isinstance(data, str | os.PathLike):
        data = [DEMO_PHOTOS if data is None else data]
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return _from_places([os.fspath(item) for item in data], part, max_images, reading, trained)
    options = DataOptions(data="", **reading)
    bands = options.intensity.over(trained or Intensity()).bands
    if isinstance(data, Mapping):
        if "pixel_values" not in data:
            raise UserError(f"Give one split of this data, not all of {list(data)}.")
        data = torch.as_tensor(data["pixel_values"])
    if isinstance(data, np.ndarray):
        data = _from_array(data, bool(bands))
    if isinstance(data, Image.Image) or (isinstance(data, Tensor) and data.ndim == 3):
        data = [data]
    if isinstance(data, Tensor) and data.ndim != 4:
        raise UserError(f"`pixel_values` must be (batch, channels, height, width); got {tuple(data.shape)}.")
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise UserError(f"Images must be a path, an image, a list of those or a Dataset; got {type(data).__name__}.")
    return Images(
        data,
        limit=max_images or options.max_eval_samples,
        ignore_exif=options.ignore_exif,
        intensity=options.intensity,
        sensors=_survey_in_memory(data, bands),
    )
