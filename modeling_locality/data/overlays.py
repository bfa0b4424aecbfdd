"""Masks as pictures."""

import numpy as np
from PIL import Image
from torch import Tensor

from .masks import voc_color

_TABLEAU = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf "
    "aec7e8 ffbb78 98df8a ff9896 c5b0d5 c49c94 f7b6d2 c7c7c7 dbdb8d 9edae5"
)
# Twenty colours that are easy to tell apart, and then VOC's, which never repeat.
PALETTE = np.array([*map(list, map(bytes.fromhex, _TABLEAU.split())), *map(voc_color, range(1, 237))], dtype=np.uint8)


def mask_image(mask: Tensor, num_labels: int) -> Image.Image:
    """Pixel values are class ids: a palette image, so that it also shows in colour, or 16-bit above 256 classes."""
    if num_labels > 256:
        return Image.fromarray(mask.numpy().astype(np.uint16))
    image = Image.fromarray(mask.numpy().astype(np.uint8))
    image.putpalette(PALETTE.tobytes())
    return image


def overlay(photo: Tensor, mask: Tensor) -> Image.Image:
    """Class colours at half strength over a (3, height, width) uint8 photo. Ignored pixels are darkened."""
    ids = mask.numpy()
    colors = PALETTE[ids.astype(np.uint8)]
    colors[ids < 0] = 0
    return Image.blend(Image.fromarray(photo.permute(1, 2, 0).numpy()), Image.fromarray(colors), 0.55)
