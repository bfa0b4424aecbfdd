"""The sheet of samples that `check` draws."""

from itertools import islice

from PIL import Image, ImageDraw, ImageOps

from ..data.checking import Check
from ..data.records import Record, RecordStream
from ..data.rows import Decoder
from ..data.splitting import subset_indices
from .overlays import overlay, with_legend

_CELL, _COLUMNS, _SHEET_SIZE = 256, 4, 12


def contact_sheet(check: Check, ignore_exif: bool) -> Image.Image | None:
    """Up to twelve usable images with their labels, or with their masks laid over them."""
    records: list[Record] = []
    for name, split in check.source.splits.items():
        if name not in check.source.unlabelled or check.source.unlabelled == set(check.source.splits):
            rows = list(islice(split, _SHEET_SIZE)) if isinstance(split, RecordStream) else split
            usable = set(subset_indices(len(rows), _SHEET_SIZE).tolist()) - check.surveys[name].faults.keys()
            records += [rows[index] for index in sorted(usable)]
    if not records:
        return None
    records = [records[index] for index in subset_indices(len(records), _SHEET_SIZE)]
    decode = Decoder(mask_format=check.mask_format, ignore_exif=ignore_exif, intensity=check.intensity)
    shown: set[int] = set()
    sheet = Image.new("RGB", (_COLUMNS * _CELL, -(-len(records) // _COLUMNS) * _CELL), "white")
    for place, record in enumerate(records):
        row = decode(record)
        shown.update(row["mask"].unique().tolist() if "mask" in row else ())
        pixels = row["image"].permute(1, 2, 0).numpy()
        photo = overlay(pixels, row["mask"].numpy()) if "mask" in row else Image.fromarray(pixels)
        left, top = place % _COLUMNS * _CELL, place // _COLUMNS * _CELL
        sheet.paste(ImageOps.contain(photo, (_CELL - 8, _CELL - 24)), (left + 4, top + 20))
        caption = " ".join((record.label or record.name).split())
        ImageDraw.Draw(sheet).text((left + 4, top + 6), caption[-44:], fill="black")
    return with_legend(sheet, list(check.shares), shown)
