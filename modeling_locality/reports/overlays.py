"""Draws masks in colour over photos, with a legend."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.decoding.masks import voc_color
from ..data.records import background_id

# The first twenty colours are Tableau's, which are easy to tell apart. Pascal VOC's follow, and never repeat.
_TABLEAU = bytes.fromhex(
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf "
    "aec7e8 ffbb78 98df8a ff9896 c5b0d5 c49c94 f7b6d2 c7c7c7 dbdb8d 9edae5"
)
PALETTE = np.vstack([np.reshape(list(_TABLEAU), (-1, 3)), *map(voc_color, range(1, 237))]).astype(np.uint8)


def class_color(index: int) -> str:
    return f"#{PALETTE[index % len(PALETTE)].tobytes().hex()}"


def overlay(photo: np.ndarray, mask: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Tint a (height, width, 3) uint8 photo by class, apart from the background. Ignored pixels are darkened."""
    indexed = Image.fromarray(mask.astype(np.uint8))
    indexed.putpalette(PALETTE.tobytes())
    colors = indexed.convert("RGB")
    if mask.min() < 0:
        colors.paste("black", mask=Image.fromarray(mask < 0))
    picture = Image.fromarray(photo)
    if (background := background_id(names)) is not None:
        colors.paste(picture, mask=Image.fromarray(mask == background))
    return Image.blend(picture, colors, 0.55)


def legend_entries(names: Sequence[str], ids: Iterable[int]) -> list[tuple[str, str]]:
    """Return the name and the colour of each of these class ids that `overlay` tints. A negative id is `ignored`."""
    tinted = sorted(set(ids) - {background_id(names)})
    return [("ignored", "black") if index < 0 else (names[index], class_color(index)) for index in tinted]


def heatmap_overlay(photo: np.ndarray, heatmap: np.ndarray) -> Image.Image:
    """Lay a (height, width) map from 0 to 1 over a dimmed uint8 photo. Its colours mean the same in every picture."""
    from matplotlib import colormaps

    levels = Image.fromarray(np.rint(255 * heatmap).astype(np.uint8))
    levels.putpalette(colormaps["inferno"](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(Image.fromarray(photo), levels.convert("RGB"), 0.7)


def heatmap_legend() -> list[tuple[str, str]]:
    """Return five values of `heatmap_overlay`'s scale, each with its colour."""
    from matplotlib import colormaps, colors

    return [(f"{level:g}", colors.to_hex(colormaps["inferno"](level))) for level in np.linspace(0, 1, 5)]


def with_legend(picture: Image.Image, names: Sequence[str], ids: Iterable[int]) -> Image.Image:
    """Return the picture with the `legend_entries` of these class ids below it."""
    from matplotlib import get_data_path  # its font has accents, Greek and Cyrillic

    size = max(12, picture.width // 80)
    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
    line_height = 3 * size // 2
    entries = []
    left = size // 2
    top = picture.height + size // 2
    for name, color in legend_entries(names, ids):
        name = " ".join(name.split())[:40]
        width = 2.5 * size + font.getlength(name)
        if left > size and left + width > picture.width:
            left = size // 2
            top += line_height
        entries.append((left, top, name, color))
        left += round(width)
    if not entries:
        return picture
    whole = Image.new("RGB", (picture.width, top + line_height), "white")
    whole.paste(picture)
    pen = ImageDraw.Draw(whole)
    for left, top, name, color in entries:
        pen.rectangle([left, top, left + size, top + size], color)
        pen.text((left + 1.4 * size, top), name, "black", font)
    return whole
