"""Everything that `locality check` says about a data set. Training makes the same checks, but stops at the first."""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce

from ..core.errors import UserError, some
from ..models.losses import IGNORE
from .classes.class_files import read_class_names
from .classes.matching import match_labels, require_targets, settle_masks
from .decoding.masks import MaskFormat
from .options import DataOptions, MaskOptions
from .records import Source
from .sources.finding import find_source
from .splitting import choose_splits
from .survey import Survey, Surveyor, all_faults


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
    faults = all_faults(source, surveys.values())
    if faults:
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
        ignored = counts.pop(IGNORE, 0)
        if ignored:
            source.notices.append(f"{ignored / total.pixels.total():.1%} of the pixels are ignored.")
    else:
        names, ids = match_labels(source.class_names, total, given)
        counts.update({ids[label]: count for label, count in total.labels.items()})
    check.shares = {name: counts[index] / max(counts.total(), 1) for index, name in enumerate(names)}
    absent = [name for name, share in check.shares.items() if not share]
    if absent:
        source.notices.append(f"These classes never occur: {some(absent)}.")
