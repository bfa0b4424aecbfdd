"""Everything that `locality check` says about a data set. Training makes the same checks, but stops at the first."""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice

from PIL import Image, ImageDraw, ImageOps

from ..errors import UserError, some
from ..models.losses import IGNORE
from .class_files import read_class_names
from .masks import MaskFormat
from .options import DataOptions, MaskOptions
from .overlays import overlay
from .records import Record, RecordStream, Source
from .rows import Decoder
from .sources import find_source
from .splitting import choose_splits, subset_indices
from .survey import Survey, Surveyor, all_faults
from .targets import match_labels, require_targets, settle_masks

_CELL, _COLUMNS, _SHEET_SIZE = 256, 4, 12


@dataclass(kw_only=True)
class Check:
    source: Source
    surveys: dict[str, Survey]
    total: Survey
    eval_name: str | None = None
    shares: dict[str, float] = field(default_factory=dict)  # by class, of the images or of the labelled pixels
    mask_format: MaskFormat | None = None
    problems: list[str] = field(default_factory=list)


def check_data(options: DataOptions, masks: MaskOptions) -> Check:
    source = find_source(options)
    surveys = {}
    for name, records in source.splits.items():
        target = None if name in source.unlabelled else "mask" if source.has_masks else "label"
        surveyor = Surveyor(target=target, ignore_exif=options.ignore_exif, by_color=bool(masks.color_map))
        surveys[name] = surveyor(records, name)
    check = Check(source=source, surveys=surveys, total=reduce(Survey.merge, surveys.values(), Survey()))
    if faults := all_faults(source, surveys.values()):
        listed = some(faults, 20, "\n  ")
        if options.skip_bad_files:
            source.notices.append(f"{len(faults)} files would be skipped:\n  {listed}")
        else:
            check.problems.append(
                f"{len(faults)} files cannot be used. Mend them, or give `--skip_bad_files`:\n  {listed}"
            )
    try:
        require_targets(source, options, source.has_masks)
        _add_classes(check, options, masks)
        check.eval_name = choose_splits(source, options, with_train=True)[1]
    except UserError as error:
        check.problems.append(str(error))
    return check


def _add_classes(check: Check, options: DataOptions, masks: MaskOptions) -> None:
    source, total = check.source, check.total
    given = read_class_names(options.class_names) if options.class_names else None
    counts: Counter[int | None] = Counter()
    if source.has_masks:
        check.mask_format, names = settle_masks(source, total, masks, given)
        for value, count in total.pixels.items():
            counts[check.mask_format.class_id(value)] += count
        if ignored := counts.pop(IGNORE, 0):
            source.notices.append(f"{ignored / total.pixels.total():.1%} of the pixels are ignored.")
    else:
        names, ids = match_labels(source.class_names, total, given)
        counts.update({ids[label]: count for label, count in total.labels.items()})
    check.shares = {name: counts[index] / max(counts.total(), 1) for index, name in enumerate(names)}
    if absent := [name for name, share in check.shares.items() if not share]:
        source.notices.append(f"These classes never occur: {some(absent)}.")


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
    decode = Decoder(mask_format=check.mask_format, ignore_exif=ignore_exif)
    sheet = Image.new("RGB", (_COLUMNS * _CELL, -(-len(records) // _COLUMNS) * _CELL), "white")
    for place, record in enumerate(records):
        row = decode(record)
        photo = (
            overlay(row["image"], row["mask"])
            if "mask" in row
            else Image.fromarray(row["image"].permute(1, 2, 0).numpy())
        )
        left, top = place % _COLUMNS * _CELL, place // _COLUMNS * _CELL
        sheet.paste(ImageOps.contain(photo, (_CELL - 8, _CELL - 24)), (left + 4, top + 20))
        caption = " ".join((record.label or record.name).split())
        ImageDraw.Draw(sheet).text((left + 4, top + 6), caption[-44:], fill="black")
    return sheet
