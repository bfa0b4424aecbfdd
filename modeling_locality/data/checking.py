"""Everything that `locality check` says about a data set. Training makes the same checks, but stops at the first."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import reduce

from ..core.errors import UserError, some
from ..core.storage import Json
from ..models.losses import IGNORE
from .classes.class_files import read_class_names
from .classes.mask_classes import reads_by_color, settle_masks
from .classes.matching import match_labels, require_targets
from .decoding.masks import MaskFormat
from .decoding.photos import Intensity
from .decoding.sensors import settle_intensity
from .loading import few_images_notice
from .options import DataOptions, MaskOptions
from .records import RecordStream, Source
from .sources.finding import find_source
from .splitting import choose_splits
from .survey import Survey, Surveyor, all_faults, shared_photos, survey_by_color


@dataclass(kw_only=True)
class Check:
    source: Source
    surveys: dict[str, Survey]
    total: Survey
    eval_name: str | None = None
    shares: dict[str, float] = field(default_factory=dict)  # by class, of the images or of the labelled pixels
    mask_format: MaskFormat | None = None
    intensity: Intensity | None = None
    problems: list[str] = field(default_factory=list)

    def to_dict(self) -> Json:
        """Return what `check.json` holds."""
        return {
            "layout": self.source.layout,
            "splits": {name: survey.sizes.total() + len(survey.faults) for name, survey in self.surveys.items()},
            "classes": self.shares,
            "problems": self.problems,
            "notices": self.source.notices,
        }


def check_data(options: DataOptions, masks: MaskOptions) -> Check:
    source = find_source(options)
    surveyor = Surveyor(
        target="mask" if source.has_masks else "label",
        ignore_exif=options.ignore_exif,
        by_color=bool(masks.color_map),
        bands=options.bands,
    )
    surveys = {
        name: (replace(surveyor, target=None) if name in source.unlabelled else surveyor)(records, name)
        for name, records in source.splits.items()
    }
    check = Check(source=source, surveys=surveys, total=reduce(Survey.merge, surveys.values(), Survey()))
    check.intensity, notices = settle_intensity(check.total.sensors, options.intensity)
    source.notices += notices + shared_photos(surveys)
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
        if check.total.pixels or check.total.labels:  # otherwise the faults say it all
            _add_classes(check, options, masks, surveyor)
        splits, check.eval_name, _ = choose_splits(source, options, with_train=True)
        if not isinstance(splits["eval"], RecordStream):
            source.notices += few_images_notice(len(splits["eval"]))
    except UserError as error:
        check.problems.append(str(error))
    return check


def _add_classes(check: Check, options: DataOptions, masks: MaskOptions, surveyor: Surveyor) -> None:
    source, total = check.source, check.total
    given = read_class_names(options.class_names) if options.class_names else None
    counts: Counter[int | None] = Counter()
    if source.has_masks:
        by_color = reads_by_color(source, total, masks, options.data_version)
        if by_color:
            survey_by_color(total, source.splits, surveyor)
        check.mask_format, names = settle_masks(source, total, masks, given, by_color)
        for value, count in total.pixels.items():
            counts[check.mask_format.class_id(value)] += count
        ignored = counts.pop(IGNORE, 0)
        if ignored:
            source.notices.append(f"{ignored / total.pixels.total():.1%} of the pixels are ignored.")
    else:
        names, ids = match_labels(source.class_names, total, given)
        for label, count in total.labels.items():
            counts[ids[label]] += count
    check.shares = {name: counts[index] / max(counts.total(), 1) for index, name in enumerate(names)}
    absent = [name for name, share in check.shares.items() if not share]
    if absent:
        source.notices.append(f"These classes never occur: {some(absent)}.")
