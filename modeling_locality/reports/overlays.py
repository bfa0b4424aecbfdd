"""Masks as pictures."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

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


def with_legend(picture: Image.Image, names: Sequence[str], ids: Iterable[int]) -> Image.Image:
    """Return the picture with the colour and the name of these class ids below it. A negative id is `ignored`."""
    from matplotlib import get_data_path  # its font has accents, Greek and Cyrillic

    size = max(12, picture.width // 80)
    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
    entries, left, top = [], size // 2, picture.height + size // 2
    for index in sorted(ids):
        name = "ignored" if index < 0 else " ".join(names[index].split())[:40]
        width = 2.5 * size + font.getlength(name)
        if left > size and left + width > picture.width:
            left, top = size // 2, top + 3 * size // 2
        entries.append((left, top, name, "black" if index < 0 else class_color(index)))
        left += round(width)
    if not entries:
        return picture
    whole = Image.new("RGB", (picture.width, top + 3 * size // 2), "white")
    whole.paste(picture)
    pen = ImageDraw.Draw(whole)
    for left, top, name, color in entries:
        pen.rectangle([left, top, left + size, top + size], color)
        pen.text((left + 1.4 * size, top), name, "black", font)
    return whole


def draw_legend_inside(picture: Image.Image, names: Sequence[str], ids: Iterable[int]) -> None:
    """Lay the legend over the foot of a picture, which keeps its size. It may take up to a third of the height."""
    legend = with_legend(Image.new("RGB", (picture.width, 0)), names, ids)
    if 0 < legend.height <= picture.height / 3:
        picture.paste(legend, (0, picture.height - legend.height), Image.new("L", legend.size, 215))
