# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Converts any image to 8-bit RGB, as a viewer would show it or through a model's bands and intensity window."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# An image is an ordinary picture, or a sensor's (height, width, bands) values of any type.
Pixels = Image.Image | np.ndarray


def is_deep(image: Image.Image) -> bool:
    """Return whether the image has more than 8 bits per value."""
    return image.mode.startswith(("I", "F"))


def looks_like_alpha(band: np.ndarray) -> bool:
    """Return whether a band is transparency, which is mostly all or nothing, and not one such as near infrared."""
    sample = band.ravel()[:: 1 + band.size // 2**16]
    is_extreme = (sample == 0) | (sample == _opaque(band.dtype))
    return bool(is_extreme.mean() >= 0.5) or len(np.unique(sample)) <= 8


def _opaque(dtype: np.dtype) -> float:
    return float(np.iinfo(dtype).max) if dtype.kind in "iu" else 1.0


def colour_bands(values: np.ndarray, bands: Sequence[int] | None) -> np.ndarray:
    """Return the `bands`, counted from 1, or else the first one or three."""
    count = values.shape[2]
    if bands and max(bands) > count:
        raise ValueError(f"it has {count} band{'s' if count > 1 else ''}, so there is no band {max(bands)}")
    if bands:
        return values[..., [band - 1 for band in bands]]
    if count > 4:
        raise ValueError(f"it has {count} bands. Choose three or one with `--bands`, such as `--bands 4 3 2`")
    return values[..., : 3 if count > 2 else 1]


def without_no_data(values: np.ndarray) -> np.ndarray:
    """Return a plain array, with NaN where a value is masked."""
    return np.ma.filled(values.astype(np.float32), np.nan) if np.ma.is_masked(values) else np.asarray(values)


def guess_window(values: np.ndarray) -> tuple[float, float]:
    """Return the values of black and white for a single image: the smallest common range that holds its values."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 1.0
    low = float(finite.min())
    peak = float(finite.max())
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return 0.0, 4095.0 if peak <= 4095 else 65535.0  # 12-bit sensors write 16-bit files.
    if low < -0.1 * abs(peak) and low < peak:
        return low, peak
    if peak <= 2:  # Reflectances can slightly exceed 1.
        return 0.0, 1.0
    return 0.0, next(top for top in (255.0, 65535.0, peak) if peak <= top)


def _values_to_rgb(values: np.ndarray, window: Sequence[float] | None, bands: Sequence[int] | None) -> np.ndarray:
    colours = without_no_data(colour_bands(values, bands))
    values = np.asarray(values)
    if colours.dtype != np.uint8:
        low, high = window or guess_window(colours)
        clipped = np.nan_to_num(colours.astype(np.float32), nan=low, posinf=low, neginf=low).clip(low, high)
        colours = ((clipped - low) * (255 / (high - low))).round().astype(np.uint8)
    if not bands and values.shape[2] in (2, 4) and looks_like_alpha(values[..., -1]):
        alpha = np.nan_to_num(values[..., -1:].astype(np.float32) / _opaque(values.dtype)).clip(0, 1)
        colours = (colours * alpha + 255 * (1 - alpha)).round().astype(np.uint8)
    return np.broadcast_to(colours, (*colours.shape[:2], 3))


def rgb_tensor(image: Pixels, window: Sequence[float] | None = None, bands: Sequence[int] | None = None) -> Tensor:
    """Return (3, height, width) uint8. Transparent pixels show white, and NaN black.

    Args:
        window: The values that become black and white, in an image of more than 8 bits.
        bands: The three bands to show, or the one, counted from 1.
    """
    if isinstance(image, Image.Image) and is_deep(image):
        image = np.asarray(image)
    elif isinstance(image, Image.Image) and bands:
        image = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if isinstance(image, np.ndarray):
        return torch.from_numpy(_values_to_rgb(np.atleast_3d(image), window, bands).copy()).permute(2, 0, 1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB"))).permute(2, 0, 1)
