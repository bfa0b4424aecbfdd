"""Reads the values that a mask stores, from a path, a PIL image or an array."""

import os

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..core.errors import UserError
from ..models.image_modes import Pixels
from .image_files import turn
from .photos import open_pixels

COLOR = 1 << 24  # this bit is set in the value of every colour that is not a grey


def color_value(red: int, green: int, blue: int) -> int:
    """Return one number for a colour. A grey gives its level, so that ids that were saved as RGB stay ids."""
    return red if red == green == blue else COLOR | red << 16 | green << 8 | blue


def describe_value(value: int) -> str:
    return f"#{value ^ COLOR:06x}" if value >= COLOR else str(value)


def stored_values(mask: Pixels, name: str, by_color: bool) -> np.ndarray:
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
        values = (values >> 8).astype(np.uint8)  # these are colours of 16 bits a channel
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < COLOR, values, -1)  # NaN and huge values stand for no data
        if not np.array_equal(values, np.round(values)):
            raise UserError(f"{name} holds fractions, not class ids")
    if values.shape[2] > 2:
        red, green, blue = values[..., :3].astype(np.int32).transpose(2, 0, 1)  # `color_value`, for a whole array
        return np.where((red == green) & (green == blue), red, COLOR | red << 16 | green << 8 | blue)
    return values[..., 0] if values.dtype == np.uint8 else values[..., 0].astype(np.int32)


def read_mask(encoded: str | bytes | Image.Image, name: str, by_color: bool = False) -> np.ndarray:
    """Return a mask's (height, width) values, upright. A palette mask gives its indices unless read `by_color`."""
    return stored_values(turn(*open_pixels(encoded, name)), name, by_color)


def as_mask_tensor(mask: object) -> Tensor:
    """Return the stored values of a path, a PIL image, an array or a tensor, as (height, width) integers."""
    if isinstance(mask, os.PathLike):
        mask = os.fspath(mask)
    if isinstance(mask, str | Image.Image):
        mask = read_mask(mask, str(mask))
    values = mask if isinstance(mask, Tensor) else np.asarray(mask)
    is_whole = not values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind in "biu"
    if values.ndim != 2 or not is_whole:
        raise UserError(f"A mask must be (height, width) whole numbers; got {tuple(values.shape)} of {values.dtype}.")
    return values if isinstance(values, Tensor) else torch.from_numpy(values.astype(np.int32))
