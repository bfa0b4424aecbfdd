"""Decodes masks, and turns the values that they store into class ids."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.errors import UserError, some
from ...models import IGNORE
from ...models.image_modes import Pixels
from ...transforms.image_files import turn
from ...transforms.masks import COLOR, color_value, describe_value, stored_values
from ...transforms.photos import open_pixels
from ..records import Drawing, Record, printable

NO_MASK = "has no mask"
_PREDICTION_PALETTE = bytes.fromhex("1f77b4ff7f0e")  # the palette of the masks that `predict` writes starts like this
_GDAL_NO_DATA = 42113  # the number of GeoTIFF's no-data tag


def voc_color(index: int) -> tuple[int, int, int]:
    """Return an id's colour in PASCAL VOC's palette, which deals its bits out to the channels from the top down."""
    channels = [0, 0, 0]
    for bit in range(24):
        channels[bit % 3] |= (index >> bit & 1) << (7 - bit // 3)
    return channels[0], channels[1], channels[2]


def mask_name(record: Record) -> str:
    if isinstance(record.mask, Drawing):
        return record.mask.name
    return printable(record.mask) if isinstance(record.mask, str) else f"the mask of {record.name}"


def record_mask(record: Record, by_color: bool, sparse: bool = False) -> tuple[np.ndarray, Pixels]:
    """Return the stored values of a record's mask, and their picture. In a `sparse` one, transparent is 0."""
    if record.mask is None:
        raise UserError(f"{record.name} {NO_MASK}")
    if isinstance(record.mask, Drawing):
        values = record.mask.draw(by_color)
        return values, values
    picture = turn(*open_pixels(record.mask, mask_name(record)))
    values = stored_values(picture, mask_name(record), by_color)
    if sparse and isinstance(picture, Image.Image) and picture.has_transparency_data:
        values = values * (np.asarray(picture.convert("RGBA").getchannel("A")) >= 128)
    return values, picture


def no_data_values(picture: Pixels, values: np.ndarray) -> set[int]:
    """Return which of a mask's stored `values` its file declares as no data, by a GeoTIFF's tag or by being NaN."""
    if isinstance(picture, Image.Image):
        tag = re.fullmatch(r"\s*(\d+)(\.0*)?\W*", str(getattr(picture, "tag_v2", {}).get(_GDAL_NO_DATA)))
        return {int(tag[1])} if tag else set()
    if picture is values or picture.size != values.size:  # a drawing, or colours
        return set()
    is_missing = np.ma.getmaskarray(picture) | np.isnan(np.asarray(picture))
    return set(np.unique(values[is_missing.reshape(values.shape)]).tolist())


def count_values(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8:
        counts = Image.fromarray(np.ascontiguousarray(values)).histogram()  # bincount would copy them as int64
        return {value: count for value, count in enumerate(counts) if count}
    found, totals = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), totals.tolist(), strict=True))


def palette_entries(mask: Pixels, indices: Collection[int]) -> list[tuple[int, int]]:
    """Return each of a palette mask's `indices` with its colour. The colours that `predict` gives are just for show."""
    if not isinstance(mask, Image.Image) or mask.mode != "P":
        return []
    palette = bytes(mask.getpalette() or ()).ljust(768, b"\0")
    if palette.startswith(_PREDICTION_PALETTE):
        return []
    return [(index, color_value(*palette[3 * index : 3 * index + 3])) for index in indices]


@dataclass(kw_only=True, frozen=True)
class MaskFormat:
    """How a data set's mask values become class ids. It is saved with a segmenter, for scoring it later.

    Attributes:
        ignored: Stored values that become `IGNORE`.
        values: The stored value of each class, where ids are not stored as they are.
        shift: The number to subtract from a stored id.
        threshold: Whether there are two classes, split at the value 128.
        by_color: Whether palette masks are read by their colours.
        sparse: Whether the masks are clicks or scribbles. Dense masks of the same classes store other values.
    """

    num_labels: int
    ignored: Sequence[int] = (255,)
    values: Sequence[int] | None = None
    shift: int = 0
    threshold: bool = False
    by_color: bool = False
    sparse: bool = False

    @property
    def class_values(self) -> Sequence[int]:
        return self.values or range(self.shift, self.shift + self.num_labels)

    @cached_property
    def _ids(self) -> dict[int, int]:
        return {value: index for index, value in enumerate(self.class_values)} | dict.fromkeys(self.ignored, IGNORE)

    @property
    def ignored_class(self) -> int | None:
        """The class whose pixels are all ignored, as with `ignore_index=0`. It stays out of the mean IoU."""
        unused = set(range(self.num_labels)) - set(self._ids.values())
        return None if self.threshold else min(unused, default=None)

    def also_ignoring(self, index: int | None) -> "MaskFormat":
        """Return a format that ignores `index` too. That is a stored value, or with a colour map a class id."""
        if index is not None and self.by_color:
            index = self.values[index] if self.values and 0 <= index < len(self.values) else None
        if index is None or index in self.ignored:
            return self
        return replace(self, ignored=[*self.ignored, index])

    def class_id(self, value: int) -> int | None:
        """Return the class id of a stored value, `IGNORE` if it is unlabelled, or None if it is unknown."""
        if self.threshold and value not in self.ignored:
            brightest_channel = max((value ^ COLOR).to_bytes(3)) if value >= COLOR else value
            return int(brightest_channel >= 128)
        return self._ids.get(value)

    def read(self, record: Record) -> Tensor:
        """Return a record's mask as (height, width) int16 class ids, with `IGNORE` where it is unlabelled."""
        values, _ = record_mask(record, self.by_color, self.sparse)
        ids = {value: self.class_id(value) for value in count_values(values)}
        outside = [describe_value(value) for value, index in ids.items() if index is None]
        if outside:
            raise UserError(f"{mask_name(record)} holds {some(outside)}, outside the {self.num_labels} classes")
        table = np.array(list(ids.values()), dtype=np.int16)
        if values.dtype == np.uint8:
            by_byte = np.zeros(256, np.int16)
            by_byte[list(ids)] = table
            return torch.from_numpy(by_byte[values])
        return torch.from_numpy(table[np.searchsorted(list(ids), values)])
