"""The one loader: find the data, choose its splits, check it, and settle its classes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from torch.utils.data import ConcatDataset

from ..core.errors import UserError, some
from .classes.class_files import read_class_names
from .classes.mask_classes import reads_by_color, settle_masks
from .classes.matching import match_labels, match_model_labels, require_targets
from .decoding.masks import MaskFormat
from .decoding.photos import Intensity
from .decoding.sensors import SensorSurvey, settle_intensity
from .options import DataOptions, MaskOptions
from .records import LazyRecords, Records, RecordStream, Source
from .rows import Decoder, Rows, as_rows, with_intensity
from .sources.finding import find_source
from .splitting import choose_splits, eval_split, limit, photo_split, scored_split, select
from .survey import Survey, Surveyor, all_faults, shared_photos, survey_by_color

logger = logging.getLogger(__name__)


FEW_SCORED_IMAGES = 30


@dataclass(kw_only=True)
class Data:
    """Checked splits under the keys `train` and `eval`, with their classes.

    Attributes:
        train_survey: What the training split holds: its photos' sizes, and its masks' pixels by stored value.
    """

    rows: dict[str, Rows]
    eval_name: str
    class_names: list[str]
    holdout_fraction: float | None = None
    mask_format: MaskFormat | None = None
    intensity: Intensity = field(default_factory=Intensity)
    sensors: SensorSurvey = field(default_factory=SensorSurvey)
    notices: list[str] = field(default_factory=list)
    train_survey: Survey = field(default_factory=Survey)


@dataclass(kw_only=True, frozen=True)
class Trained:
    """What a model knows of the data that it was trained on.

    Attributes:
        classes: Those of its head, if that is what is scored. The data's are matched to them.
        mask_format: How its masks were read.
    """

    intensity: Intensity | None = None
    classes: Sequence[str] | None = None
    mask_format: MaskFormat | None = None


def few_images_notice(count: int) -> list[str]:
    return [f"The score rests on only {count} images, so chance can move it far."] if count < FEW_SCORED_IMAGES else []


def load_labelled(
    options: DataOptions, masks: MaskOptions | None = None, *, with_train: bool = True, trained: Trained | None = None
) -> Data:
    """Load classification data, or segmentation data if `masks` is given.

    Args:
        with_train: Also load the training split. Without it, data that has a single split is scored whole.
        trained: For a model that will read the data.
    """
    trained = trained or Trained()
    choose = None if with_train else partial(scored_split, options=options)
    source = find_source(options, "classes" if masks is None else "masks", choose)
    require_targets(source, options, wants_masks=masks is not None)
    splits, eval_name, holdout_fraction = choose_splits(source, options, with_train)
    by_color = bool(masks and masks.color_map)
    if masks and trained.mask_format and masks.label_map in (None, "compact") and source.mask_values is None:
        by_color |= trained.mask_format.by_color
    surveyor = Surveyor(
        target="label" if masks is None else "mask",
        decode_photos=options.check_data,
        ignore_exif=options.ignore_exif,
        by_color=by_color,
        bands=options.intensity.over(trained.intensity or Intensity()).bands,
        collective=True,
    )
    surveys = _drop_or_refuse_faults(source, splits, surveyor, options)
    survey = reduce(Survey.merge, surveys.values(), Survey())
    given = read_class_names(options.class_names, options.data_version) if options.class_names else None

    mask_format = label_ids = None
    if masks is not None:
        if reads_by_color(source, survey, masks, options.data_version):
            by_color = True
            survey_by_color(survey, splits, surveyor)
            surveys["train"] = survey  # the stored values have changed
        mask_format, names = settle_masks(source, survey, masks, given, by_color, trained.classes, trained.mask_format)
    elif trained.classes:
        names, label_ids = match_model_labels(source, survey, given, trained.classes)
    else:
        names, label_ids = match_labels(source.class_names, survey, given)
    choose_window = not trained.classes and options.data_version > 1
    intensity, notices = settle_intensity(survey.sensors, options.intensity, trained.intensity, choose_window)
    source.notices += notices
    if not isinstance(splits["eval"], RecordStream):
        source.notices += few_images_notice(len(splits["eval"]))
    for notice in source.notices:
        logger.warning(notice)
    decode = Decoder(label_ids=label_ids, mask_format=mask_format, ignore_exif=options.ignore_exif, intensity=intensity)
    return Data(
        rows={key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()},
        eval_name=eval_name,
        class_names=names,
        holdout_fraction=holdout_fraction,
        mask_format=mask_format,
        intensity=intensity,
        notices=source.notices,
        train_survey=surveys.get("train", survey),
    )


def load_photos(options: DataOptions, part: str = "eval", trained: Intensity | None = None) -> Data:
    """Return `find_photos`, read as a model was `trained` to, or else with the set's own intensity window."""
    data = find_photos(options, part, trained)
    data.intensity, notices = settle_intensity(data.sensors, options.intensity, trained, options.data_version > 1)
    for notice in notices:
        logger.warning(notice)
    data.rows[part] = with_intensity(data.rows[part], data.intensity)
    return data


def find_photos(options: DataOptions, part: str = "eval", trained: Intensity | None = None) -> Data:
    """Find and check photos under the key `part`, with their labels if every one has a label.

    `eval` is the evaluation split or else the training one, `train` is the training split, and `all` is every split.
    """
    wants_all = part == "all" and not options.eval_split and not options.streaming
    choose = partial(photo_split, options=options, part=part)
    source = find_source(options, "photos") if wants_all else find_source(options, "any labels", choose)
    if source.bad_files:  # faults in labels and pairing are no obstacle here
        source.notices.append(f"Left out: {some(source.bad_files, 3, '; ')}.")
        source.bad_files = []
    records: Records
    if wants_all:
        name = "all"
        joined: ConcatDataset = ConcatDataset(list(source.splits.values()))  # type: ignore[arg-type]
        records = LazyRecords(joined.__getitem__, range(len(joined)))
    else:
        name = choose(list(source.splits))
        records = source.splits[name]
    splits = {part: limit(records, options.max_train_samples if part == "train" else options.max_eval_samples)}
    bands = options.intensity.over(trained or Intensity()).bands
    surveyor = Surveyor(target=None, decode_photos=options.check_data, ignore_exif=options.ignore_exif, bands=bands)
    survey = _drop_or_refuse_faults(source, splits, surveyor, options)[part]
    names = source.class_names if source.class_names and survey.labels.total() == survey.sizes.total() > 0 else []
    label_ids = {label: index for index, label in enumerate(names)} or None
    for notice in source.notices:
        logger.warning(notice)
    rows = as_rows(splits[part], Decoder(label_ids=label_ids, ignore_exif=options.ignore_exif), options.skip_bad_files)
    return Data(rows={part: rows}, eval_name=name, class_names=names, sensors=survey.sensors, notices=source.notices)


def load_for_pretraining(options: DataOptions) -> Data:
    """Labels are optional. Where the data has them, and a split to score, the rows carry them."""
    source = find_source(options, "any labels")
    scored = eval_split(source, options)
    if not source.has_masks and source.class_names and (scored or options.holdout_fraction):
        return load_labelled(options)
    if not source.has_masks and source.class_names:
        logger.warning("The data has no split to score k-NN accuracy on. `--holdout_fraction 0.1` makes one.")
    photos = load_photos(options, "train")
    rows, decode = photos.rows["train"], Decoder(ignore_exif=options.ignore_exif, intensity=photos.intensity)
    splits = {"train": rows.records, "eval": limit(rows.records, options.max_eval_samples or 256)}
    unlabelled = {key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()}
    return Data(
        rows=unlabelled, eval_name="a sample of the training images", class_names=[], intensity=photos.intensity
    )


def _drop_or_refuse_faults(
    source: Source, splits: dict[str, Records], surveyor: Surveyor, options: DataOptions
) -> dict[str, Survey]:
    surveys = {key: surveyor(records, key) for key, records in splits.items()}
    source.notices += shared_photos(surveys)
    faults = all_faults(source, surveys.values())
    if faults:
        listed = some(faults, 10, "\n  ")
        if not options.skip_bad_files:
            raise UserError(f"Some files cannot be used. Mend them, or give `--skip_bad_files`:\n  {listed}")
        source.notices.append(f"Skipped {len(faults)} files:\n  {listed}")
    for key, records in splits.items():
        if not isinstance(records, RecordStream):
            bad = surveys[key].faults
            if bad:
                splits[key] = select(records, [index for index in range(len(records)) if index not in bad])
            if len(records) == len(bad):
                raise UserError(f"The {key} split of {options.data} has no usable images.")
    return surveys
