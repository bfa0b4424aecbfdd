"""Decoding masks, and the rule that turns their values into class ids."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.errors import UserError, some
from ...models.image_files import turn
from ...models.image_modes import Pixels
from ...models.losses import IGNORE
from ..records import Drawing, Encoded, Record, printable
from .photos import open_pixels

COLOR = 1 << 24  # set in the value of every colour that is not a grey


def color_value(red: int, green: int, blue: int) -> int:
    """One number per colour. A grey is its level, so ids saved as RGB stay ids."""
    return red if red == green == blue else COLOR | red << 16 | green << 8 | blue


def describe_value(value: int) -> str:
    return f"#{value ^ COLOR:06x}" if value >= COLOR else str(value)


def voc_color(index: int) -> tuple[int, int, int]:
    """PASCAL VOC's palette deals the bits of an id out to the three channels, from their highest bit down."""
    red, green, blue = (
        sum((index >> (3 * place + channel) & 1) << (7 - place) for place in range(8)) for channel in range(3)
    )
    return red, green, blue


def mask_name(record: Record) -> str:
    if isinstance(record.mask, Drawing):
        return record.mask.name
    return printable(record.mask) if isinstance(record.mask, str) else f"the mask of {record.name}"


def open_mask(encoded: Encoded, name: str) -> Pixels:
    """Decode a mask, and turn it upright."""
    return turn(*open_pixels(encoded, name))


def _packed(colors: np.ndarray) -> np.ndarray:
    red, green, blue = colors[..., :3].astype(np.int32).transpose(2, 0, 1)
    return np.where((red == green) & (green == blue), red, COLOR | red << 16 | green << 8 | blue)


def mask_values(mask: Pixels, name: str, by_color: bool) -> np.ndarray:
    """Return the (height, width) stored values. A palette mask gives its indices, unless it is read `by_color`."""
    if isinstance(mask, Image.Image):
        if mask.mode == "1":
            mask = mask.convert("L")
        elif mask.mode in ("LA", "PA") and not by_color:
            mask = mask.getchannel(0)
        if len(mask.getbands()) > 1 or (mask.mode == "P" and by_color):
            mask = mask.convert("RGB")
    values = np.atleast_3d(np.asarray(mask))
    if values.shape[2] > 4:
        raise UserError(f"{name} has {values.shape[2]} bands, not one of class ids")
    if values.shape[2] > 2 and values.dtype == np.uint16 and values.max() > 255:
        values = (values >> 8).astype(np.uint8)  # colours, in 16 bits
    if values.dtype.kind == "f" and not np.array_equal(values, np.round(values)):
        raise UserError(f"{name} holds fractions, not class ids")
    if values.shape[2] > 2:
        return _packed(values)
    return values[..., 0] if values.dtype == np.uint8 else values[..., 0].astype(np.int32)


def palette_colors(mask: Pixels, indices: Iterable[int]) -> dict[int, int]:
    """Return the colour of each of a palette mask's `indices`, and nothing for any other mask."""
    if not isinstance(mask, Image.Image) or mask.mode != "P":
        return {}
    palette = [*(mask.getpalette() or ()), *[0] * 768]
    return {index: color_value(*palette[3 * index : 3 * index + 3]) for index in indices}


def record_mask(record: Record, by_color: bool) -> tuple[np.ndarray, Pixels]:
    """Return the stored values of a record's mask, and the picture that they came from."""
    if record.mask is None:
        raise UserError(f"{record.name} has no mask")
    if isinstance(record.mask, Drawing):
        values = record.mask.draw(by_color)
        return values, values
    picture = open_mask(record.mask, mask_name(record))
    return mask_values(picture, mask_name(record), by_color), picture


@dataclass(frozen=True)
class JoinedMasks(Drawing):
    """Several files that each mark a part of one photo's mask."""

    paths: Sequence[str]

    def draw(self, by_color: bool) -> np.ndarray:
        parts = [mask_values(open_mask(path, path), path, by_color) for path in self.paths]
        if len({part.shape for part in parts}) > 1:
            raise UserError(f"The masks {some(self.paths)} differ in size")
        return reduce(np.maximum, parts)


def count_values(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8:
        counts = Image.fromarray(np.ascontiguousarray(values)).histogram()  # bincount would widen every pixel
        return {value: count for value, count in enumerate(counts) if count}
    found, totals = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), totals.tolist(), strict=True))


@dataclass(kw_only=True, frozen=True)
class MaskFormat:
    """The rule for a whole data set. It is saved with a segmenter, so that later scoring reads masks the same way.

    Attributes:
        ignored: Stored values that become `IGNORE`.
        values: The stored value of each class, where ids are not stored as they are.
        shift: What to subtract from a stored id.
        threshold: Two classes, split at 128.
        by_color: Read palette masks by their colours.
    """

    num_labels: int
    ignored: Sequence[int] = (255,)
    values: Sequence[int] | None = None
    shift: int = 0
    threshold: bool = False
    by_color: bool = False

    @cached_property
    def _ids(self) -> dict[int, int]:
        values = self.values or range(self.shift, self.shift + self.num_labels)
        return {value: index for index, value in enumerate(values)} | dict.fromkeys(self.ignored, IGNORE)

    @property
    def ignored_class(self) -> int | None:
        """The class whose pixels are all ignored, as with `ignore_index=0`. It stays out of the mean IoU."""
        unused = set(range(self.num_labels)) - set(self._ids.values())
        return None if self.threshold else min(unused, default=None)

    def also_ignoring(self, index: int | None) -> "MaskFormat":
        """`index` is a stored value, or with a colour map a class id."""
        if index is not None and self.by_color:
            index = self.values[index] if self.values and 0 <= index < len(self.values) else None
        return self if index is None or index in self.ignored else replace(self, ignored=[*self.ignored, index])

    def class_id(self, value: int) -> int | None:
        """None for a value outside the classes."""
        if self.threshold and value not in self.ignored:
            brightest_channel = max((value ^ COLOR).to_bytes(3)) if value >= COLOR else value
            return int(brightest_channel >= 128)
        return self._ids.get(value)

    def read(self, record: Record) -> Tensor:
        """(height, width) int16 class ids, with `IGNORE` where the mask is unlabelled."""
        values, _ = record_mask(record, self.by_color)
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


def as_mask_tensor(mask: object) -> Tensor:
    """Return the stored values of a path, a PIL image, an array or a tensor, as (height, width) integers."""
    if isinstance(mask, os.PathLike):
        mask = os.fspath(mask)
    if isinstance(mask, str | Image.Image):
        mask = mask_values(open_mask(mask, str(mask)), str(mask), by_color=False)
    values = mask if isinstance(mask, Tensor) else np.asarray(mask)
    is_whole = not values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind in "biu"
    if values.ndim != 2 or not is_whole:
        raise UserError(f"A mask must be (height, width) whole numbers; got {tuple(values.shape)} of {values.dtype}.")
    return values if isinstance(values, Tensor) else torch.from_numpy(values.astype(np.int32))
