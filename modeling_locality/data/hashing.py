"""The hashes by which photos and labels are known, wherever they lie and whatever they are called."""

import io
from hashlib import blake2b

import numpy as np
from PIL import Image

from ..core.errors import UserError
from ..models.image_modes import Pixels, is_deep
from .records import Encoded

_HASH_BYTES = 8
_SAMPLE_BYTES = 4096
_COMPRESSED_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_THUMBNAIL_SIDE = 128


def short_hash(content: bytes | memoryview) -> str:
    return blake2b(content, digest_size=_HASH_BYTES).hexdigest()


def hash_values(values: np.ndarray) -> str:
    return short_hash(np.ascontiguousarray(values).data)


def hash_file(image: Encoded, name: str) -> str:
    """Return a hash of an image as it is stored, without decoding it.

    A JPEG or a PNG is known by its length and by its first, middle and last bytes, since changing its pixels shifts
    all the compressed data after them. So the time does not grow with the size of the photos.
    """
    if isinstance(image, Image.Image):
        return short_hash(image.tobytes())
    try:
        with io.BytesIO(image) if isinstance(image, bytes) else open(image, "rb") as file:  # noqa: PTH123 (faster)
            content = file.read(_SAMPLE_BYTES)
            if not content.startswith(_COMPRESSED_STARTS):
                return short_hash(content + file.read())
            size = file.seek(0, io.SEEK_END)
            for start in (size // 2, max(size - _SAMPLE_BYTES, 0)):
                file.seek(start)
                content += file.read(_SAMPLE_BYTES)
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}") from error
    return short_hash(content + str(size).encode())


def hash_pixels(pixels: Pixels) -> str:
    """Return a hash that is equal for equal pixels, in whatever lossless format they are stored."""
    if isinstance(pixels, Image.Image) and not is_deep(pixels):
        if pixels.mode != "RGB":
            pixels = pixels.convert("RGB")
        pixels = pixels.reduce(1 + max(pixels.size) // _THUMBNAIL_SIDE)
    return hash_values(np.asarray(pixels))
