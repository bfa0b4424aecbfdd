"""Collects everything that `locality check` reports. Training makes the same checks, but stops at the first problem."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict

from ..core.errors import UserError, some
from ..models import IGNORE
from ..transforms.photos import Intensity
from .classes.class_files import given_class_names
from .classes.matching import match_labels, require_targets
from .decoding.masks import MaskFormat
from .decoding.sensors import choose_intensity
from .labels import Labels, Trained
from .options import DataOptions, MaskOptions
from .records import Records, Source
from .splitting import choose_splits, few_images_notice
from .survey import Survey, Surveyor, all_faults, shared_photos, unlabeled_advice
from .unlabeled import usable_unlabeled


class CheckRecord(TypedDict):
    """The contents of `check.json`."""

    layout: str | None
    splits: dict[str, int]
    guesses: int  # how many of the labels `predict` wrote, which nobody has changed since
    classes: dict[str, float]
    problems: list[str]
    notices: list[str]


@dataclass(kw_only=True)
class Check:
    """The findings on one data set, with a survey of each split and their `total`."""

    source: Source
    surveys: dict[str, Survey]
    total: Survey
    eval_name: str | None = None
    shares: dict[str, float] = field(default_factory=dict)  # each class's share of the images or labelled pixels
    mask_format: MaskFormat | None = None
    intensity: Intensity | None = None
    problems: list[str] = field(default_factory=list)

    def to_dict(self) -> CheckRecord:
        return {
            "layout": self.source.layout,
            "splits": {name: survey.sizes.total() + len(survey.faults) for name, survey in self.surveys.items()},
            "guesses": self.source.num_guesses,
            "classes": self.shares,
            "problems": self.problems,
            "notices": self.source.notices,
        }


def check_data(options: DataOptions, masks: MaskOptions, unlabeled_data: str | None = None) -> Check:
    """Read every split of a data set, and return what it holds and what would stop training on it."""
    labels = Labels(options, masks, "either", Trained(), unlabeled_data)
    source, options = labels.source, labels.options
    labelled = {name: records for name, records in source.splits.items() if name not in source.unlabelled}
    surveys = labels.survey(labelled)
    surveys = {name: surveys.get(name) or Surveyor(options)(records, name) for name, records in source.splits.items()}
    check = Check(source=source, surveys=surveys, total=Survey.total(surveys.values()))
    check.intensity, notices = choose_intensity(check.total.sensors, options.intensity)
    source.notices += notices + shared_photos(surveys)

    faults = all_faults(source, surveys)
    listed = some(faults, 20, "\n  ")
    if faults and options.skip_bad_files:
        source.notices.append(f"{len(faults)} files would be skipped:\n  {listed}")
    elif faults:
        listed += unlabeled_advice(faults)
        check.problems.append(f"{len(faults)} files cannot be used. Fix them, or give `--skip_bad_files`:\n  {listed}")
    try:
        require_targets(source, options, source.has_masks)
        if check.total.pixels or check.total.labels:  # otherwise no file was usable, which is reported above
            _add_class_shares(check, labels, labelled)
        splits, check.eval_name, _ = choose_splits(source, options, with_train=True)
        source.notices += few_images_notice(splits.get("eval"))
        if labels.unlabeled is not None:
            scored = splits.get("eval", [])
            usable, _ = usable_unlabeled(labels.unlabeled, source, splits["train"], scored, labels.surveyor)
            source.notices.append(f"{len(usable)} unlabelled photos would be trained on.")
    except UserError as error:
        check.problems.append(str(error))
    return check


def _add_class_shares(check: Check, labels: Labels, splits: dict[str, Records]) -> None:
    source = check.source
    total = check.total
    counts: Counter[int | None] = Counter()
    if source.has_masks:
        check.mask_format, names = labels.mask_classes(splits, check.surveys)
        total = check.total = Survey.total(check.surveys.values())
        for value, count in total.pixels.items():
            counts[check.mask_format.class_id(value)] += count
        ignored = counts.pop(IGNORE, 0)
        if ignored:
            source.notices.append(f"{ignored / total.pixels.total():.1%} of the pixels are ignored.")
    else:
        names, ids = match_labels(source.class_names, total, given_class_names(labels.options))
        for label, count in total.labels.items():
            counts[ids[label]] += count
    check.shares = {name: counts[index] / max(counts.total(), 1) for index, name in enumerate(names)}
    absent = [name for name, share in check.shares.items() if not share]
    if absent:
        source.notices.append(f"These classes never occur: {some(absent)}.")
