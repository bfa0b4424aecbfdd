"""Reads image files with all their bits and bands. Pillow alone cuts colour to 8 bits and four bands."""

import io
import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from ..models.image_modes import Pixels

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_VALUES = 2**30  # over all bands

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_GDAL_NO_DATA = 42113  # the TIFF tag that holds the value of missing pixels
# By EXIF orientation: whether to swap rows and columns, and then the axes to reverse.
_TURNS: dict[int, tuple[bool, int | tuple[int, ...]]] = {
    2: (False, 1),
    3: (False, (0, 1)),
    4: (False, 0),
    5: (True, ()),
    6: (True, 1),
    7: (True, (0, 1)),
    8: (True, 0),
}
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. A damaged tag counts as upright, as it does in viewers."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, SyntaxError, TypeError, struct.error):
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def turn(pixels: Any, exif_orientation: int) -> Any:
    """Return a PIL image or an array turned upright."""
    if exif_orientation not in _TURNS:
        return pixels
    if isinstance(pixels, Image.Image):
        turned = pixels.transpose(Image.Transpose[_TRANSPOSES[exif_orientation]])
        turned.info = {key: value for key, value in turned.info.items() if key == "transparency"}
        return turned
    swaps, axes = _TURNS[exif_orientation]
    return np.flip(pixels.swapaxes(0, 1) if swaps else pixels, axes)


def _read_tiff(file: BinaryIO) -> np.ndarray | None:
    """Return a TIFF's values turned upright, or None if Pillow can read it without loss."""
    import tifffile  # It loads imagecodecs, which is slow, and which ordinary photos do not need.

    with tifffile.TiffFile(file) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not page.is_reduced and not page.is_mask]  # skips previews and masks
        count = sum(page.imagedepth for page in pages)
        if count != 1:
            raise ValueError(f"it is a multi-page TIFF, with {count} pages. Save each page as a file of its own")
        page = pages[0]
        is_grey_or_rgb = page.photometric in (1, 2)
        is_ordinary = page.bitspersample <= 8 and page.sampleformat == 1
        if is_ordinary and (page.samplesperpixel == 1 or not is_grey_or_rgb):
            return None
        if page.imagelength * page.imagewidth > MAX_PIXELS or math.prod(page.shape) > MAX_VALUES:
            raise ValueError(f"its size {page.shape} exceeds limits of {MAX_PIXELS} pixels and {MAX_VALUES} values")
        values = np.atleast_3d(page.asarray(maxworkers=1))
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, 2)
        if values.dtype.kind == "c":
            raise ValueError("it holds complex numbers. Save their amplitude")
        no_data = page.tags.valueof(_GDAL_NO_DATA)
        if no_data is not None and values.dtype != np.uint8 and math.isfinite(float(no_data)):
            values = np.ma.masked_equal(values, float(no_data))
        return turn(values, int(page.tags.valueof(ExifTags.Base.Orientation, 1)))


def _read(file: BinaryIO) -> tuple[Pixels, int]:
    start = file.read(26)
    file.seek(0)
    values = _read_tiff(file) if start.startswith(_TIFF_STARTS) else None
    if values is not None:
        return values, 1
    if start[4:].startswith(_HEIF_BRANDS):
        try:
            import pillow_heif
        except ImportError:
            raise ValueError("reading HEIC needs `pip install pillow-heif`") from None
        pillow_heif.register_heif_opener()
    with Image.open(file) as image:
        image.load()
        exif_orientation = orientation(image)
    if image.format == "PNG" and start[24] == 16 and start[25] != 0:  # 16 bits, and more than one band
        import imagecodecs

        file.seek(0)
        return imagecodecs.png_decode(file.read()), exif_orientation
    return image, exif_orientation


def read_pixels(source: str | os.PathLike | bytes | Image.Image) -> tuple[Pixels, int]:
    """Decode a path or a file's contents completely. Return the pixels as stored, and their EXIF orientation.

    Values that a GeoTIFF declares as no data are masked.
    """
    if isinstance(source, Image.Image):
        path = getattr(source, "filename", "")
        is_unread = bool(getattr(source, "tile", None)) and source.tell() == 0
        if not (is_unread and source.format in ("PNG", "TIFF") and Path(path).is_file()):
            source.load()
            return source, orientation(source)
        source = path  # Pillow has not decoded it yet, so the file can still be read with all its bits.
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        return _read(file)


def read_image(path: str | os.PathLike) -> Pixels:
    """Read an image file with all its bits and bands, turned upright.

    Returns:
        A PIL image where Pillow loses nothing, and otherwise a (height, width, bands) array, in which a GeoTIFF's
        no-data values are masked. `LocalityImageProcessor` takes either.
    """
    return turn(*read_pixels(path))
