"""Decoding photos."""

import os
import struct
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.errors import UserError, blaming_input
from ...models.image_files import orientation, read_pixels, turn
from ...models.image_modes import Pixels, rgb_tensor
from ..records import Encoded, Record


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


LATER_SUFFIXES = _suffixes("apng heif hif j2k jp2 jpf jpx mpo pbm pnm tga")  # since data version 2
PHOTO_SUFFIXES = _suffixes("avif bmp gif heic jfif jpe jpeg jpg pgm png ppm tif tiff webp") | LATER_SUFFIXES
UNREAD_SUFFIXES = _suffixes("arw cr2 cr3 dcm dicom dng exr hdr jxl nef nii orf psd raf rw2")

# The decoders raise each of these for one kind of damage or another.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError, EOFError, IndexError, struct.error, zlib.error)

# PIL warns at 89 million pixels and refuses at twice that. The refusal is the limit; the warning is noise.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF data")


@dataclass(frozen=True)
class Intensity:
    """How sensor images become 8-bit RGB. It is saved with a model, as its processor's `intensity`.

    Attributes:
        window: The values that become black and white. Without it, each image's depth is guessed.
        bands: The three bands to show, or the one, counted from 1.
    """

    window: list[float] | None = None
    bands: list[int] | None = None

    @classmethod
    def of(cls, processor: object) -> "Intensity":
        return cls(**getattr(processor, "intensity", None) or {})

    def over(self, other: "Intensity") -> "Intensity":
        """Fill what this leaves open from `other`."""
        return Intensity(self.window or other.window, self.bands or other.bands)


def open_pixels(encoded: Encoded, name: str) -> tuple[Pixels, int]:
    """Return the pixels as stored and their EXIF orientation. A truncated file fails here, under its own name."""
    try:
        return read_pixels(encoded)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image that Pillow can read") from error
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def size_of(pixels: Pixels) -> tuple[int, int]:
    """Return (width, height)."""
    return pixels.size if isinstance(pixels, Image.Image) else (pixels.shape[1], pixels.shape[0])


def photo_size(encoded: Encoded, name: str, ignore_exif: bool) -> tuple[int, int]:
    """Return the (width, height) that `read_photo` gives. A JPEG need not be decoded for that."""
    if isinstance(encoded, str) and encoded.lower().endswith((".jpg", ".jpeg")):
        with (
            blaming_input(f"{name} cannot be read", OSError, Image.DecompressionBombError),
            Image.open(encoded) as image,
        ):
            size, exif_orientation = image.size, orientation(image)
    else:
        pixels, exif_orientation = open_pixels(encoded, name)
        size = size_of(pixels)
    return (size[1], size[0]) if exif_orientation > 4 and not ignore_exif else size


def _as_rgb(pixels: Pixels, name: str, intensity: Intensity | None) -> Tensor:
    intensity = intensity or Intensity()
    with blaming_input(f"{name} cannot be shown", ValueError):
        return rgb_tensor(pixels, intensity.window, intensity.bands)


def read_photo(record: Record, ignore_exif: bool = False, intensity: Intensity | None = None) -> Tensor:
    """Return (3, height, width) uint8, turned upright as a viewer would."""
    pixels, exif_orientation = open_pixels(record.image, record.name)
    return _as_rgb(pixels if ignore_exif else turn(pixels, exif_orientation), record.name, intensity)


def _checked_array(array: np.ndarray, intensity: Intensity) -> np.ndarray:
    # Floats may be anything, normalised `pixel_values` too, so they need a window.
    has_scale = array.dtype in (np.uint8, np.uint16, np.int16) or (array.dtype.kind in "iuf" and intensity.window)
    has_bands = array.ndim == 2 or (array.ndim == 3 and (array.shape[2] in (1, 3, 4) or intensity.bands))
    if not (has_scale and has_bands and array.size):
        raise UserError(
            f"An image must be a (height, width, channels) array of uint8 or of 16 bits; got {array.shape} of "
            f"{array.dtype}. Other values need an `intensity_window`, and other channels `bands`."
        )
    return array


def as_rgb_tensor(image: object, ignore_exif: bool = False, intensity: Intensity | None = None) -> Tensor:
    """Read a path, a PIL image, a channels-last array or a channels-first uint8 tensor as (3, height, width) uint8."""
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
        return image if len(image) == 3 else image.expand(3, -1, -1)
    if isinstance(image, np.ndarray):
        return _as_rgb(_checked_array(image, intensity or Intensity()), "An array", intensity)
    if isinstance(image, str | os.PathLike):
        image = str(Path(image).expanduser())
    if not isinstance(image, str | Image.Image):
        raise UserError(f"An image must be a path, a PIL image or uint8 pixels; got {type(image).__name__}.")
    return read_photo(Record(str(image), image), ignore_exif, intensity)
