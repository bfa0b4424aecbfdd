"""Decodes photos into 8-bit RGB tensors."""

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
from ...extensions.image_files import orientation, read_pixels, turn
from ...extensions.image_modes import Pixels, rgb_tensor
from ..records import Encoded, Record

_READ_FORMATS = (
    "apng avif bmp gif heic heif hif j2k jfif jp2 jpe jpeg jpf jpg jpx mpo pbm pgm png pnm ppm tga tif tiff webp"
)
_UNREAD_FORMATS = "arw cr2 cr3 dcm dicom dng exr hdr jxl nef nii orf psd raf rw2"
PHOTO_SUFFIXES = frozenset(f".{name}" for name in _READ_FORMATS.split())
UNREAD_SUFFIXES = frozenset(f".{name}" for name in _UNREAD_FORMATS.split())

# The decoders raise each of these for one kind of damage or another.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError, EOFError, IndexError, struct.error, zlib.error)

# PIL warns at 89 million pixels and refuses at twice that. We read every image that it does not refuse.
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

    def over(self, other: "Intensity | None") -> "Intensity":
        """Return this intensity, with the fields that it leaves unset taken from `other`."""
        other = other or Intensity()
        return Intensity(self.window or other.window, self.bands or other.bands)


def open_pixels(encoded: Encoded, name: str) -> tuple[Pixels, int]:
    """Return the pixels as stored and their EXIF orientation. A truncated file fails here, under its own name."""
    try:
        return read_pixels(encoded)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image that Pillow can read") from error
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def upright_size(pixels: Pixels, exif_orientation: int, ignore_exif: bool) -> tuple[int, int]:
    """Return the (width, height) after the EXIF rotation. Orientations above 4 swap the two."""
    width, height = pixels.size if isinstance(pixels, Image.Image) else pixels.shape[1::-1]
    return (height, width) if exif_orientation > 4 and not ignore_exif else (width, height)


def photo_size(encoded: Encoded, name: str, ignore_exif: bool) -> tuple[int, int]:
    """Return the (width, height) that `read_photo` gives. Of a JPEG, only the header is read."""
    if not isinstance(encoded, str) or not encoded.lower().endswith((".jpg", ".jpeg")):
        return upright_size(*open_pixels(encoded, name), ignore_exif)
    with blaming_input(f"{name} cannot be read", OSError, Image.DecompressionBombError), Image.open(encoded) as image:
        return upright_size(image, orientation(image), ignore_exif)


def _as_rgb(pixels: Pixels, name: str, intensity: Intensity | None) -> Tensor:
    intensity = intensity or Intensity()
    with blaming_input(f"{name} cannot be shown", ValueError):
        return rgb_tensor(pixels, intensity.window, intensity.bands)


def read_photo(record: Record, ignore_exif: bool = False, intensity: Intensity | None = None) -> Tensor:
    """Return a record's photo as (3, height, width) uint8, rotated upright as a viewer would show it."""
    pixels, exif_orientation = open_pixels(record.image, record.name)
    return _as_rgb(pixels if ignore_exif else turn(pixels, exif_orientation), record.name, intensity)


def as_rgb_tensor(image: object, ignore_exif: bool = False, intensity: Intensity | None = None) -> Tensor:
    """Read a path, a PIL image, a channels-last array or a channels-first uint8 tensor as (3, height, width) uint8."""
    intensity = intensity or Intensity()
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
        return image if len(image) == 3 else image.expand(3, -1, -1)
    if isinstance(image, np.ndarray):
        # Floats have no standard range, and may even be normalised `pixel_values`, so they need a window.
        has_scale = image.dtype in (np.uint8, np.uint16, np.int16) or (image.dtype.kind in "iuf" and intensity.window)
        has_bands = image.ndim == 2 or (image.ndim == 3 and (image.shape[2] in (1, 3, 4) or intensity.bands))
        if not (has_scale and has_bands and image.size):
            raise UserError(
                f"An image must be a (height, width, channels) array of uint8 or of 16 bits; got {image.shape} of "
                f"{image.dtype}. Other values need an `intensity_window`, and other channels `bands`."
            )
        return _as_rgb(image, "An array", intensity)
    if isinstance(image, str | os.PathLike):
        image = str(Path(image).expanduser())
    if not isinstance(image, str | Image.Image):
        raise UserError(f"An image must be a path, a PIL image or uint8 pixels; got {type(image).__name__}.")
    return read_photo(Record(str(image), image), ignore_exif, intensity)
