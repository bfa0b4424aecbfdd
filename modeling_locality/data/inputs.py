"""The one door for images: rows and batches from whatever a function was given."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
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
from .decoding.photos import PHOTO_SUFFIXES, as_rgb_tensor
from .loading import load_photos
from .options import DataOptions
from .rows import Row, Rows
from .splitting import subset_indices

DEMO_PHOTOS = "demo:photos"

# A Hub id, folder or zip; one image or a list of them (PIL, path or array); a Dataset; or ready `pixel_values`.
ImageInput = Any


class Batch(NamedTuple):
    pixel_values: Tensor
    names: list[str]
    labels: list[int | None]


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

    @property
    def count(self) -> int | None:
        return min(len(self.rows), self.limit or len(self.rows)) if isinstance(self.rows, Sized) else None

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
                row["image"] = as_rgb_tensor(fields["image"], self.ignore_exif)
            yield row

    def batches(self, processor: Callable[[], LocalityImageProcessor], batch_size: int) -> Iterator[Batch]:
        """Yield batches of `pixel_values`. `processor` is called for the image processor only if a row needs one."""

        def prepared(row: Row) -> Row:
            # One at a time, since photos at full size can be far larger than the batch that they become.
            if "image" in row:
                row["pixel_values"] = processor()(row.pop("image"), return_tensors="pt").pixel_values[0]
            return row

        for rows in batched(map(prepared, self), batch_size):
            sizes = sorted({tuple(row["pixel_values"].shape) for row in rows})
            if len(sizes) > 1:
                raise UserError(f"All `pixel_values` must have one size; got {sizes}.")
            pixel_values = torch.stack([row["pixel_values"] for row in rows])
            yield Batch(pixel_values, [row["name"] for row in rows], [row["label"] for row in rows])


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
    """The photos of several places. Each name starts with its folder's, since two may hold the same file names."""

    def __init__(self, places: Sequence[str], sources: Sequence[Rows]) -> None:
        paths = [Path(place).resolve() for place in places]
        self.folders = [path.parent.name if path.suffix.lower() in PHOTO_SUFFIXES else path.name for path in paths]
        self.sources = sources

    def __iter__(self) -> Iterator[Row]:
        for folder, rows in zip(self.folders, self.sources, strict=True):
            yield from ({"image": row["image"], "name": f"{folder or '.'}/{row['name']}"} for row in rows)


def _from_places(places: Sequence[str], part: str, max_images: int | None, reading: Json) -> Images:
    if max_images is not None:
        reading = reading | {"max_eval_samples": max_images}
    loaded = [load_photos(DataOptions(data=place, **reading), part) for place in places]
    notices = [notice for each in loaded for notice in each.notices]
    if len(places) > 1:
        return Images(_JoinedRows(places, [each.rows[part] for each in loaded]), limit=max_images, notices=notices)
    place, split = places[0], loaded[0].eval_name
    # A report gets passed on, so it names a folder without the path to it.
    description = Path(place).resolve().name if Path(place).exists() else place
    if split != "train" and place != DEMO_PHOTOS:
        description += f" ({split})"
    return Images(loaded[0].rows[part], description, max_images, notices)


def _from_array(array: np.ndarray) -> object:
    has_channels_last = array.shape[-1] in (1, 3, 4)
    if array.ndim == 2 or (array.ndim == 3 and has_channels_last):
        return [array]
    if array.ndim == 4 and not has_channels_last and array.dtype.kind == "f":
        return torch.from_numpy(array)  # `pixel_values`
    if array.ndim not in (3, 4) or (array.ndim == 3 and len(array) == 3):
        raise UserError(f"An array must be (height, width, channels), or a stack of those; got {array.shape}.")
    return array


def find_images(data: ImageInput, max_images: int | None = None, part: str = "eval", **reading: Any) -> Images:
    """Recognise what `data` is. Without it, take the three sample photos.

    Args:
        max_images: Use a fixed random subset of this size.
        part: Which splits of a data set to take, as in `load_photos`.
        reading: Fields of `DataOptions`, for data that is given by name.
    """
    if max_images is not None and max_images < 1:
        raise UserError(f"`max_images` must be at least 1; got {max_images}.")
    if isinstance(data, Images):
        return data
    if data is None or isinstance(data, str | os.PathLike):
        data = [DEMO_PHOTOS if data is None else data]
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return _from_places([os.fspath(item) for item in data], part, max_images, reading)
    if isinstance(data, Mapping):
        if "pixel_values" not in data:
            raise UserError(f"Give one split of this data, not all of {list(data)}.")
        data = torch.as_tensor(data["pixel_values"])
    if isinstance(data, np.ndarray):
        data = _from_array(data)
    if isinstance(data, Image.Image) or (isinstance(data, Tensor) and data.ndim == 3):
        data = [data]
    if isinstance(data, Tensor) and data.ndim != 4:
        raise UserError(f"`pixel_values` must be (batch, channels, height, width); got {tuple(data.shape)}.")
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise UserError(f"Images must be a path, an image, a list of those or a Dataset; got {type(data).__name__}.")
    limit = max_images or reading.get("max_eval_samples")
    return Images(data, limit=limit, ignore_exif=reading.get("ignore_exif", False))
