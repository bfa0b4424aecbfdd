"""Decoding photos."""

import io
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ...core.errors import UserError
from ...models.image_modes import rgb_tensor
from ..records import Encoded, Record

PHOTO_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".jfif",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)

# PIL warns at 89 million pixels and refuses at twice that. The refusal is the limit; the warning is noise.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(encoded: Encoded, name: str) -> Image.Image:
    """Decode completely, so that a truncated file fails here and under its own name."""
    if isinstance(encoded, Image.Image):
        return encoded
    try:
        with Image.open(io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded) as image:
            image.load()
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image that Pillow can read") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    return image


def is_turned(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)


def upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) if is_turned(image) else image


def read_photo(record: Record, ignore_exif: bool = False) -> Tensor:
    """(3, height, width) uint8, turned upright as a viewer would."""
    image = open_image(record.image, record.name)
    return rgb_tensor(image if ignore_exif else upright(image))


def _array_as_image(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_colour = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8
    is_grey = array.ndim == 2 and array.dtype in (np.uint8, np.uint16)
    if not (is_colour or is_grey) or not array.size:
        raise UserError(
            f"An image must be a (height, width, channels) array of uint8; got {array.shape} of {array.dtype}."
        )
    return Image.fromarray(array)


def as_rgb_tensor(image: object, ignore_exif: bool = False) -> Tensor:
    """Read a path, a PIL image, a channels-last array or a channels-first uint8 tensor as (3, height, width) uint8."""
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
        return image if len(image) == 3 else image.expand(3, -1, -1)
    if isinstance(image, np.ndarray):
        image = _array_as_image(image)
    if isinstance(image, str | os.PathLike):
        image = str(Path(image).expanduser())
    if not isinstance(image, str | Image.Image):
        raise UserError(f"An image must be a path, a PIL image or uint8 pixels; got {type(image).__name__}.")
    return read_photo(Record(str(image), image), ignore_exif)
