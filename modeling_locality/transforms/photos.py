"""Turns a photo, given as a path, a PIL image or an array, into an 8-bit RGB tensor."""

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

from ..core.errors import UserError, blaming_input
from ..models.image_modes import Pixels, rgb_tensor
from .image_files import read_pixels, turn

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


def open_pixels(encoded: str | bytes | Image.Image, name: str) -> tuple[Pixels, int]:
    """Return the pixels as stored and their EXIF orientation. A truncated file fails here, under its own name."""
    try:
        return read_pixels(encoded)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image that Pillow can read") from error
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise UserError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def pixels_to_rgb(pixels: Pixels, name: str, intensity: Intensity | None) -> Tensor:
    intensity = intensity or Intensity()
    with blaming_input(f"{name} cannot be shown", ValueError):
        return rgb_tensor(pixels, intensity.window, intensity.bands)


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
        return pixels_to_rgb(image, "An array", intensity)
    if isinstance(image, str | os.PathLike):
        image = str(Path(image).expanduser())
    if not isinstance(image, str | Image.Image):
        raise UserError(f"An image must be a path, a PIL image or uint8 pixels; got {type(image).__name__}.")
    pixels, exif_orientation = open_pixels(image, str(image))
    return pixels_to_rgb(pixels if ignore_exif else turn(pixels, exif_orientation), str(image), intensity)
