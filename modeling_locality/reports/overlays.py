"""Masks as pictures."""

import numpy as np
from PIL import Image

from ..data.decoding.masks import voc_color

_TABLEAU = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf "
    "aec7e8 ffbb78 98df8a ff9896 c5b0d5 c49c94 f7b6d2 c7c7c7 dbdb8d 9edae5"
)
# Twenty colours that are easy to tell apart, and then VOC's, which never repeat.
PALETTE = np.array([*map(list, map(bytes.fromhex, _TABLEAU.split())), *map(voc_color, range(1, 237))], dtype=np.uint8)


def class_color(index: int) -> str:
    return f"#{PALETTE[index % len(PALETTE)].tobytes().hex()}"


def mask_image(mask: np.ndarray) -> Image.Image:
    """Return an image whose pixel values are the class ids. An 8-bit one has a palette, so that it shows in colour."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(PALETTE.tobytes())
    return image


def overlay(photo: np.ndarray, mask: np.ndarray) -> Image.Image:
    """Lay class colours at half strength over a (height, width, 3) uint8 photo. Ignored pixels are darkened."""
    colors = PALETTE[mask.astype(np.uint8)]
    colors[mask < 0] = 0
    return Image.blend(Image.fromarray(photo), Image.fromarray(colors), 0.55)
