"""Decoding photos."""

import io
import warnings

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


def as_rgb_tensor(image: object) -> Tensor:
    """A row's image (PIL, a channels-last uint8 array or a channels-first uint8 tensor) as (3, height, width)."""
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
        return image if len(image) == 3 else image.expand(3, -1, -1)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise UserError(f"An image must be a PIL image or uint8 pixels; got {type(image).__name__}.")
    return rgb_tensor(image)
