"""Batches of `pixel_values` from whatever was given as data."""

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
from ..data.loading import load_photos
from ..data.options import DataOptions
from ..data.splitting import subset_indices
from ..models import LocalityImageProcessor
from .decoding.photos import as_rgb_tensor

DEMO_PHOTOS = "demo:photos"

# A Hub id, folder or zip; one image or a list of them (PIL, path or array); a Dataset; or ready `pixel_values`.
ImageInput = Any


class Batch(NamedTuple):
    pixel_values: Tensor
    names: list[str]
    labels: list[int | None]


@dataclass
class Images:
    """Rows that can be gone through more than once. A row is an image, `pixel_values`, or a mapping with either."""

    rows: Any
    description: str = "the given images"
    limit: int | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def count(self) -> int | None:
        return min(len(self.rows), self.limit or len(self.rows)) if isinstance(self.rows, Sized) else None

    def _indexed(self) -> Iterable[tuple[int, Any]]:
        if isinstance(self.rows, Sized) and hasattr(self.rows, "__getitem__"):
            return ((index, self.rows[index]) for index in subset_indices(len(self.rows), self.limit).tolist())
        return islice(enumerate(self.rows), self.limit)

    def batches(self, processor: Callable[[], LocalityImageProcessor], batch_size: int) -> Iterator[Batch]:
        """`processor` is called for the image processor, and only if some row needs one."""
        for indexed in batched(self._indexed(), batch_size):
            rows = [_as_row(row) for _, row in indexed]
            if "pixel_values" in rows[0]:
                pixel_values = torch.stack([torch.as_tensor(row["pixel_values"]) for row in rows])
            else:
                # One at a time, since photos at full size can be far larger than the batch that they become.
                parts = [processor()(as_rgb_tensor(row["image"]), return_tensors="pt").pixel_values for row in rows]
                pixel_values = torch.cat(parts)
            names = [str(row.get("name", index)) for (index, _), row in zip(indexed, rows, strict=True)]
            yield Batch(pixel_values, names, [_label(row) for row in rows])


def _as_row(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Sequence) and len(row) == 2:  # torchvision's (image, label)
        return {**_as_row(row[0]), "label": row[1]}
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


def find_images(data: ImageInput, max_images: int | None = None) -> Images:
    if max_images is not None and max_images < 1:
        raise UserError(f"`max_images` must be at least 1; got {max_images}.")
    if isinstance(data, Images):
        return data
    if data is None or isinstance(data, str | os.PathLike):
        data = DataOptions(data=os.fspath(DEMO_PHOTOS if data is None else data), max_eval_samples=max_images)
    if isinstance(data, DataOptions):
        loaded = load_photos(data)
        split = "" if loaded.eval_name == "train" or data.data == DEMO_PHOTOS else f" ({loaded.eval_name})"
        # A report gets passed on, so it names a folder without the path to it.
        name = Path(data.data).resolve().name if Path(data.data).exists() else data.data
        return Images(loaded.rows["eval"], name + split, max_images, loaded.notices)
    if isinstance(data, Mapping):
        if "pixel_values" not in data:
            raise UserError(f"Give one split of this data, not all of {list(data)}.")
        data = torch.as_tensor(data["pixel_values"])
    if isinstance(data, Image.Image) or (isinstance(data, Tensor) and data.ndim == 3):
        data = [data]
    if isinstance(data, Tensor) and data.ndim != 4:
        raise UserError(f"`pixel_values` must be (batch, channels, height, width); got {tuple(data.shape)}.")
    return Images(data, limit=max_images)
