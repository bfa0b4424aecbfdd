"""Loads a data set: finds its files, chooses its splits, checks its records and decides its classes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..core.errors import UserError, some
from ..transforms.photos import Intensity
from .classes.class_files import given_class_names
from .classes.mask_classes import MaskClassFinder, must_read_by_color
from .classes.matching import match_labels, match_model_labels, require_targets
from .decoding.masks import MaskFormat
from .decoding.sensors import SensorSurvey, choose_intensity
from .options import DataOptions, MaskOptions
from .records import Records, RecordStream, Source
from .rows import Decoder, ImageRows, Rows, as_rows, sample_of, with_decoding
from .sources.finding import find_source
from .splitting import (
    certain_eval_split,
    choose_splits,
    eval_split,
    few_images_notice,
    joined,
    limit,
    select,
    train_split,
)
from .survey import Survey, Surveyor, all_faults, shared_photos, unlabeled_advice
from .unlabeled import list_unlabeled, usable_unlabeled

logger = logging.getLogger(__name__)

_PRETRAINING_EVAL_IMAGES = 256


@dataclass(kw_only=True)
class Data:
    """A checked data set, with its `rows` under the keys `train` and `eval`. A holdout of 0 has no `eval`."""

    rows: dict[str, Rows]
    unlabeled: ImageRows | None = None  # the photos of `unlabeled_data`
    eval_name: str  # describes the scored images, for reports
    class_names: list[str]
    holdout_fraction: float | None = None
    mask_format: MaskFormat | None = None
    intensity: Intensity = field(default_factory=Intensity)
    sensors: SensorSurvey = field(default_factory=SensorSurvey)
    notices: list[str] = field(default_factory=list)
    train_survey: Survey = field(default_factory=Survey)  # the photo sizes and mask values of the training split


@dataclass(kw_only=True, frozen=True)
class Trained:
    """How a model's training data was read, so that new data is read in the same way."""

    intensity: Intensity | None = None
    classes: Sequence[str] | None = None  # given when the model's own head is scored; the data's classes must match
    mask_format: MaskFormat | None = None


def load_labelled(
    options: DataOptions,
    masks: MaskOptions | None = None,
    *,
    with_train: bool = True,
    trained: Trained | None = None,
    unlabeled_data: str | None = None,
) -> Data:
    """Load classification data, or segmentation data if `masks` is given.

    Args:
        with_train: Also load the training split. Without it, data that has a single split is scored whole.
        trained: What is known of the model that will read the data.
        unlabeled_data: Where to find more photos to train on, which need no masks.
    """
    trained = trained or Trained()
    options = replace(options, is_sparse=bool(masks and masks.sparse_labels))
    photos = None
    if unlabeled_data:
        photos, options = list_unlabeled(unlabeled_data, options)
    choose = None if with_train else partial(certain_eval_split, options=options)
    source = find_source(options, "classes" if masks is None else "masks", choose)
    require_targets(source, options, wants_masks=masks is not None)
    splits, eval_name, holdout_fraction = choose_splits(source, replace(options, max_eval_samples=None), with_train)
    scored = splits.get("eval", [])
    if "eval" in splits:
        splits["eval"] = limit(scored, options.max_eval_samples)
    by_color = bool(masks and masks.color_map)
    if masks and trained.mask_format and masks.label_map in (None, "compact") and source.mask_values is None:
        by_color |= trained.mask_format.by_color and trained.mask_format.sparse == masks.sparse_labels
    reading = replace(options, bands=options.intensity.over(trained.intensity).bands)
    surveyor = Surveyor(reading, "label" if masks is None else "mask", by_color, distributed=True)
    surveys = _drop_or_refuse_bad_files(source, splits, surveyor)
    survey = Survey.total(surveys.values())

    given = given_class_names(options)
    mask_format = label_ids = None
    if masks is not None:
        if not options.is_format_1 and must_read_by_color(source, survey, masks):
            survey = Survey.total(map(replace(surveyor, by_color=True), splits.values(), splits))
            surveys["train"] = survey  # the training split's own survey still counts indices
        mask_format, names = MaskClassFinder(source, survey, masks, given).find(trained.classes, trained.mask_format)
    elif trained.classes:
        names, label_ids = match_model_labels(source, survey, given, trained.classes)
    else:
        names, label_ids = match_labels(source.class_names, survey, given)
    choose_window = not options.is_format_1 and not trained.classes
    intensity, notices = choose_intensity(survey.sensors, options.intensity, trained.intensity, choose_window)
    source.notices += notices + few_images_notice(splits.get("eval"))
    unlabeled = None
    if photos is not None:
        records = usable_unlabeled(photos, source, splits["train"], scored, surveyor)
        unlabeled = ImageRows(records, Decoder(ignore_exif=options.ignore_exif, intensity=intensity))
    log_notices(source.notices)
    decode = Decoder(label_ids=label_ids, mask_format=mask_format, ignore_exif=options.ignore_exif, intensity=intensity)
    return Data(
        rows={key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()},
        unlabeled=unlabeled,
        eval_name=eval_name,
        class_names=names,
        holdout_fraction=holdout_fraction,
        mask_format=mask_format,
        intensity=intensity,
        notices=source.notices,
        train_survey=surveys.get("train", survey),
    )


def load_photos(options: DataOptions, part: str = "eval", trained: Intensity | None = None) -> Data:
    """Return the photos of `find_photos`, read with a model's `trained` intensity or else with the set's own."""
    data = find_photos(options, part, trained)
    data.intensity, notices = choose_intensity(data.sensors, options.intensity, trained, not options.is_format_1)
    log_notices(notices)
    data.rows[part] = with_decoding(data.rows[part], intensity=data.intensity)
    return data


def find_photos(options: DataOptions, part: str = "eval", trained: Intensity | None = None) -> Data:
    """Find and check photos. They are returned under the key `part`, with labels if every photo has one.

    Args:
        part: `eval` is the evaluation split or else the training split, `train` the latter, and `all` every split.
    """

    def choose(names: list[str]) -> str:
        scored = None if part == "train" else eval_split(names, options)
        return scored or train_split(names, options)

    records: Records
    if part == "all" and not options.eval_split and not options.streaming:
        source = find_source(options, "photos")
        name = "all"
        records = joined(source.splits.values())
    else:
        source = find_source(options, "any labels", choose)
        name = choose(list(source.splits))
        records = source.splits[name]
    if source.bad_files:  # labels are not needed here, so a faulty or unpaired one does not stop the command
        source.notices.append(f"Left out: {some(source.bad_files, 3, '; ')}.")
        source.bad_files = []
    splits = {part: limit(records, options.max_train_samples if part == "train" else options.max_eval_samples)}
    surveyor = Surveyor(replace(options, bands=options.intensity.over(trained).bands))
    survey = _drop_or_refuse_bad_files(source, splits, surveyor)[part]
    log_notices(source.notices)

    names = []
    if source.class_names and survey.labels.total() == survey.sizes.total() > 0:
        names = source.class_names
    label_ids = {label: index for index, label in enumerate(names)} or None
    rows = as_rows(splits[part], Decoder(label_ids=label_ids, ignore_exif=options.ignore_exif), options.skip_bad_files)
    return Data(rows={part: rows}, eval_name=name, class_names=names, sensors=survey.sensors, notices=source.notices)


def load_for_pretraining(options: DataOptions) -> Data:
    """Load photos for self-supervised training. The rows carry labels if the data has them and a split to score."""
    source = find_source(options, "any labels")
    scored = eval_split(source.splits, options, source.unlabelled)
    if source.class_names and not source.has_masks:
        if scored or options.holdout_fraction is not None:
            return load_labelled(options)
        logger.warning("The data has no split to score k-NN accuracy on. `--holdout_fraction 0.1` makes one.")
    photos = load_photos(options, "train")
    train = with_decoding(photos.rows["train"], label_ids=None)
    if options.holdout_fraction == 0:
        return replace(photos, rows={"train": train}, eval_name="no images", class_names=[], holdout_fraction=0)
    rows = {"train": train, "eval": sample_of(train, options.max_eval_samples or _PRETRAINING_EVAL_IMAGES)}
    return Data(rows=rows, eval_name="a sample of the training images", class_names=[], intensity=photos.intensity)


def log_notices(notices: Sequence[str]) -> None:
    for notice in notices:
        logger.warning(notice)


def _drop_or_refuse_bad_files(source: Source, splits: dict[str, Records], surveyor: Surveyor) -> dict[str, Survey]:
    """Survey each split. Unusable records are an error, or with `skip_bad_files` are removed from `splits`."""
    surveys = {key: surveyor(records, key) for key, records in splits.items()}
    source.notices += shared_photos(surveys)
    faults = all_faults(source, surveys)
    if faults:
        listed = some(faults, 10, "\n  ")
        if not surveyor.options.skip_bad_files:
            advice = unlabeled_advice(faults) if "train" in splits else ""
            raise UserError(f"Some files cannot be used. Fix them, or give `--skip_bad_files`:\n  {listed}{advice}")
        source.notices.append(f"Skipped {len(faults)} files:\n  {listed}")
    for key, records in splits.items():
        if not isinstance(records, RecordStream):
            bad = surveys[key].faults
            if len(records) == len(bad):
                raise UserError(f"The {key} split of {surveyor.options.data} has no usable images.")
            if bad:
                splits[key] = select(records, [index for index in range(len(records)) if index not in bad])
    return surveys
