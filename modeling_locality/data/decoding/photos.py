"""Decodes a data set's photos into 8-bit RGB tensors."""

from PIL import Image
from torch import Tensor

from ...core.errors import blaming_input
from ...models.image_modes import Pixels
from ...transforms.image_files import orientation, turn
from ...transforms.photos import Intensity, open_pixels, pixels_to_rgb
from ..records import Encoded, Record

_READ_FORMATS = (
    "apng avif bmp gif heic heif hif j2k jfif jp2 jpe jpeg jpf jpg jpx mpo pbm pgm png pnm ppm tga tif tiff webp"
)
_UNREAD_FORMATS = "arw cr2 cr3 dcm dicom dng exr hdr jxl nef nii orf psd raf rw2"
PHOTO_SUFFIXES = frozenset(f".{name}" for name in _READ_FORMATS.split())
UNREAD_SUFFIXES = frozenset(f".{name}" for name in _UNREAD_FORMATS.split())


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


def read_photo(record: Record, ignore_exif: bool = False, intensity: Intensity | None = None) -> Tensor:
    """Return a record's photo as (3, height, width) uint8, rotated upright as a viewer would show it."""
    pixels, exif_orientation = open_pixels(record.image, record.name)
    return pixels_to_rgb(pixels if ignore_exif else turn(pixels, exif_orientation), record.name, intensity)
