"""Draws sheets of captioned images, for `locality check` and `locality suggest`."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ..data.checking import Check
from ..data.records import Record, RecordStream
from ..data.rows import Decoder
from ..data.splitting import subset_indices
from .overlays import overlay, with_legend

CELL = 256  # the side of each image's square, in pixels
_COLUMNS = 4
_NUM_IMAGES = 12


def draw_sheet(cells: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    """Draw images with their captions in a grid."""
    sheet = Image.new("RGB", (_COLUMNS * CELL, math.ceil(len(cells) / _COLUMNS) * CELL), "white")
    for place, (photo, caption) in enumerate(cells):
        left = place % _COLUMNS * CELL
        top = place // _COLUMNS * CELL
        sheet.paste(ImageOps.contain(photo, (CELL - 8, CELL - 24)), (left + 4, top + 20))
        ImageDraw.Draw(sheet).text((left + 4, top + 6), " ".join(caption.split())[-44:], fill="black")
    return sheet


def contact_sheet(check: Check, ignore_exif: bool) -> Image.Image | None:
    """Draw up to twelve usable images with their labels or masks. Labelled splits are preferred."""
    records: list[Record] = []
    for name, split in check.source.splits.items():
        if name not in check.source.unlabelled or check.source.unlabelled == set(check.source.splits):
            rows = list(islice(split, _NUM_IMAGES)) if isinstance(split, RecordStream) else split
            usable = set(subset_indices(len(rows), _NUM_IMAGES).tolist()) - check.surveys[name].faults.keys()
            records += [rows[index] for index in sorted(usable)]
    if not records:
        return None
    records = [records[index] for index in subset_indices(len(records), _NUM_IMAGES)]
    decode = Decoder(mask_format=check.mask_format, ignore_exif=ignore_exif, intensity=check.intensity)
    shown: set[int] = set()
    cells = []
    for record in records:
        row = decode(record)
        photo = Image.fromarray(row["image"].permute(1, 2, 0).numpy())
        if "mask" in row:
            shown.update(row["mask"].unique().tolist())
            photo = overlay(np.asarray(photo), row["mask"].numpy(), list(check.shares))
        cells.append((ImageOps.contain(photo, (CELL, CELL)), record.label or record.name))
    return with_legend(draw_sheet(cells), list(check.shares), shown)
