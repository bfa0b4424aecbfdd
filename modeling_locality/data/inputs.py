"""Turns the `images` argument of the public functions, in any of its forms, into rows and batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..core.errors import UserError
from ..core.progress import batched
from ..core.spool import Spooled
from ..models import LocalityImageProcessor
from ..models.image_modes import is_deep
from ..transforms.photos import Intensity, as_rgb_tensor
from .decoding.photos import PHOTO_SUFFIXES
from .decoding.sensors import SensorSurvey, choose_intensity
from .delimited import find_column
from .loading import find_photos, log_notices
from .options import DataOptions
from .records import printable
from .rows import Row, Rows, with_decoding
from .splitting import subset_indices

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
    """Wraps images of any form.

    It yields rows with a `name`, a `label` or None, a `place` (a path or an index), and `image` or `pixel_values`.
    """

    rows: Any
    description: str = "the given images"
    limit: int | None = None
    notices: list[str] = field(default_factory=list)
    ignore_exif: bool = False
    intensity: Intensity = field(default_factory=Intensity)
    sensors: SensorSurvey = field(default_factory=SensorSurvey)
    place: str | None = None  # the value of `--data` that gives these images, if there is one

    @property
    def count(self) -> int | None:
        if not isinstance(self.rows, Sized):
            return None
        return min(len(self.rows), self.limit or len(self.rows))

    def for_model(self, processor: LocalityImageProcessor | None, choose_window: bool = True) -> "Images":
        """Return these images with an intensity: the one given, else the processor's, else one from their values."""
        intensity, notices = choose_intensity(self.sensors, self.intensity, Intensity.of(processor), choose_window)
        log_notices(notices)
        rows = self.rows
        if isinstance(rows, _JoinedRows):
            rows = replace(rows, intensity=intensity)
        elif isinstance(rows, Rows):
            rows = with_decoding(rows, intensity=intensity)
        return replace(self, rows=rows, intensity=intensity, notices=self.notices + notices)

    def replayable(self) -> "Images":
        """Return images that can be iterated several times, even if these come from a generator."""
        if isinstance(self.rows, Iterator):
            return replace(self, rows=Spooled(islice(self.rows, self.limit)))
        return self

    def __iter__(self) -> Iterator[Row]:
        indexed: Iterable[tuple[int, object]]
        if isinstance(self.rows, Sized) and hasattr(self.rows, "__getitem__"):
            indexed = ((index, self.rows[index]) for index in subset_indices(len(self.rows), self.limit).tolist())
        else:
            indexed = islice(enumerate(self.rows), self.limit)
        for index, given in indexed:
            fields = _as_mapping(given)
            row: Row = {"name": str(fields.get("name", index)), "label": _class_id(fields)}
            row["place"] = fields.get("photo_path", index)
            if "pixel_values" in fields:
                row["pixel_values"] = torch.as_tensor(fields["pixel_values"])
            else:
                row["image"] = as_rgb_tensor(fields["image"], self.ignore_exif, self.intensity)
            yield row

    def batches(self, processor: Callable[[], LocalityImageProcessor], batch_size: int) -> Iterator[Batch]:
        """Yield batches of `pixel_values`. `processor` returns the image processor, and is called only if needed."""

        def preprocess(row: Row) -> Row:
            # Rows are processed one at a time, since full-size photos can be far larger than the batch they become.
            if "image" in row:
                row["size"] = tuple(row["image"].shape[1:])
                row["pixel_values"] = processor()(row.pop("image"), return_tensors="pt").pixel_values[0]
            return row

        for rows in batched(map(preprocess, self), batch_size):
            shapes = sorted({tuple(row["pixel_values"].shape) for row in rows})
            if len(shapes) > 1:
                raise UserError(f"All `pixel_values` must have one size; got {shapes}.")
            yield Batch(
                pixel_values=torch.stack([row["pixel_values"] for row in rows]),
                names=[row["name"] for row in rows],
                labels=[row["label"] for row in rows],
                sizes=[row.get("size") for row in rows],
            )


def _as_mapping(row: object) -> Mapping[str, Any]:
    """Return a row of any form as a mapping that has an `image` or `pixel_values`."""
    if isinstance(row, str | os.PathLike):
        return {"image": row, "name": Path(row).name, "photo_path": Path(row)}
    if isinstance(row, Sequence) and len(row) == 2:  # torchvision's (image, label)
        return {**_as_mapping(row[0]), "label": row[1]}
    if isinstance(row, Tensor) and row.is_floating_point():
        return {"pixel_values": row}
    if not isinstance(row, Mapping):
        return {"image": row}
    if "pixel_values" in row or "image" in row:
        return row
    for value in row.values():
        if isinstance(value, Image.Image):
            return {**row, "image": value}
    raise UserError(f"A row needs an image or `pixel_values`; got the keys {list(row)}.")


def _class_id(row: Mapping[str, Any]) -> int | None:
    label = row.get(find_column(row, ("label", "labels", "fine_label")) or "label")
    if isinstance(label, Tensor) and label.ndim == 0:
        label = label.item()
    return int(label) if isinstance(label, int | np.integer) and label >= 0 else None


@dataclass
class _JoinedRows:
    """The photos of several files or folders, each once. Names start with the folder, since file names may repeat."""

    places: Sequence[str]
    sources: Sequence[Rows]
    intensity: Intensity | None = None

    def __iter__(self) -> Iterator[Row]:
        paths = [Path(place).expanduser().resolve() for place in self.places]
        folders = [path.parent if path.suffix.lower() in PHOTO_SUFFIXES else path for path in paths]
        depth = 1  # how many of the folders' last names it takes to tell them apart
        while len({folder.parts[-depth:] for folder in folders}) < len(set(folders)):
            depth += 1
        seen: set[object] = set()
        for folder, rows in zip(folders, self.sources, strict=True):
            prefix = printable("/".join(folder.parts[1:][-depth:])) or "."
            decode = replace(rows.decode, intensity=self.intensity)
            for record in rows.records:
                key = Path(record.image).resolve() if isinstance(record.image, str) else (folder, record.name)
                if key not in seen:
                    seen.add(key)
                    yield decode(record) | {"name": f"{prefix}/{record.name}", "label": None}


def _from_places(places: Sequence[str], part: str, options: DataOptions, trained: Intensity | None) -> Images:
    loaded = [find_photos(replace(options, data=place), part, trained) for place in places]
    images = Images(_JoinedRows(places, [data.rows[part] for data in loaded]), intensity=options.intensity)
    for data in loaded:
        images.notices += data.notices
        images.sensors.merge(data.train_survey.sensors)
    if len(places) > 1:
        return images
    place = places[0]
    # Reports get passed on to others, so they name a folder without the path to it.
    description = Path(place).resolve().name if Path(place).exists() else place
    if loaded[0].eval_name != "train" and place != DEMO_PHOTOS:
        description += f" ({loaded[0].eval_name})"
    return replace(images, rows=loaded[0].rows[part], description=description, place=place)


def _survey_deep_images(images: object, bands: Sequence[int] | None) -> SensorSurvey:
    """Survey the in-memory images of more than 8 bits. Ordinary photos that PIL has not loaded yet stay on the disk."""
    survey = SensorSurvey()
    for index, image in enumerate(images if isinstance(images, list | tuple | np.ndarray) else ()):
        is_deep_array = isinstance(image, np.ndarray) and image.dtype in (np.uint16, np.int16) and image.ndim in (2, 3)
        if is_deep_array or (isinstance(image, Image.Image) and is_deep(image)):
            survey.add(image, f"Image {index}", bands)
    return survey


def _from_array(array: np.ndarray, has_bands: bool) -> object:
    """Return an array as a sequence of images, or as a tensor of `pixel_values`."""
    has_channels_last = has_bands or array.shape[-1] in (1, 3, 4)
    if array.ndim == 2 or (array.ndim == 3 and has_channels_last):
        return [array]
    if array.ndim == 4 and not has_channels_last and array.dtype.kind == "f":
        return torch.from_numpy(array)
    if array.ndim not in (3, 4) or (array.ndim == 3 and len(array) == 3):
        raise UserError(f"An array must be (height, width, channels), or a stack of those; got {array.shape}.")
    return array


def find_images(
    data: ImageInput,
    max_images: int | None = None,
    part: str = "eval",
    trained: Intensity | None = None,
    options: DataOptions | None = None,
) -> Images:
    """Return the images that `data` holds or names, or the three sample photos if it is None.

    Args:
        max_images: Use a fixed random subset of this size.
        part: Which splits of a data set to take, as in `find_photos`.
        trained: The intensity of the model that will read them. Images of many bands need its `bands`.
        options: How to read the images. Its `data` is not used.
    """
    if max_images is not None and max_images < 1:
        raise UserError(f"`max_images` must be at least 1; got {max_images}.")
    if isinstance(data, Images):
        return data
    options = options or DataOptions()
    options = replace(options, max_eval_samples=max_images or options.max_eval_samples)
    if data is None or isinstance(data, str | os.PathLike):
        data = [DEMO_PHOTOS if data is None else data]
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return replace(_from_places(list(map(os.fspath, data)), part, options, trained), limit=max_images)

    bands = options.intensity.over(trained).bands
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
    images = Images(data, limit=options.max_eval_samples, ignore_exif=options.ignore_exif, intensity=options.intensity)
    images.sensors = _survey_deep_images(data, bands)
    return images
