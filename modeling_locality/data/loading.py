"""Loads a data set: finds its files, chooses its splits, checks its records and decides its classes."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..core.errors import UserError, some
from ..core.run_record import SeenPhotos
from ..transforms.photos import Intensity
from .classes.class_files import given_class_names
from .classes.matching import match_labels, match_model_labels, require_targets
from .decoding.masks import MaskFormat
from .decoding.sensors import choose_intensity
from .hashing import short_hash
from .labels import Labels, Trained
from .options import DataOptions, MaskOptions
from .records import Records, RecordStream, Source, split_role
from .rows import Decoder, ImageRows, Rows, as_rows, sample_of, with_decoding
from .sources.finding import Wanted, find_source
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
from .survey import Survey, Surveyor, all_faults, unlabeled_advice
from .unlabeled import usable_unlabeled

logger = logging.getLogger(__name__)

_PRETRAINING_EVAL_IMAGES = 256


@dataclass(kw_only=True)
class Data:
    """A checked data set, with its `rows` under the keys `train` and `eval`. A holdout of 0 has no `eval`."""

    rows: dict[str, Rows]
    unlabeled: ImageRows | None = None  # the photos of `unlabeled_data`
    eval_name: str  # describes the scored images, for reports
    class_names: list[str]
    seen: SeenPhotos = field(default_factory=SeenPhotos)  # what a run on this data trains on and holds out
    fingerprint: str = ""  # a hash of all the photos and labels, and of how the masks are read
    num_guesses: int = 0
    is_all_inside: bool = True  # whether every file lies in the folder that was given
    mask_format: MaskFormat | None = None
    intensity: Intensity = field(default_factory=Intensity)
    notices: list[str] = field(default_factory=list)
    train_survey: Survey = field(default_factory=Survey)  # of the training split, or else of the only one

    @property
    def num_trained(self) -> int | None:
        """The number of training images, which a stream does not know."""
        return len(self.rows["train"]) if isinstance(self.rows["train"], ImageRows) else None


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
    choose = None if with_train or options.seen.held_out else partial(certain_eval_split, options=options)
    wanted: Wanted = "classes" if masks is None else "masks"
    labels = Labels(options, masks or MaskOptions(), wanted, trained, unlabeled_data, choose)
    source, options, surveyor = labels.source, labels.options, labels.surveyor
    require_targets(source, options, wants_masks=masks is not None)
    splits, eval_name, holdout_fraction = choose_splits(source, options, with_train)
    scored = splits.get("eval", [])
    if "eval" in splits:
        splits["eval"] = limit(scored, options.max_eval_samples)
    surveys = labels.survey(splits)
    _refuse_bad_files(source, splits, surveys, options)
    survey = Survey.total(surveys.values())

    mask_format = label_ids = None
    if masks is not None:
        mask_format, names = labels.mask_classes(splits, surveys)
    elif trained.classes:
        names, label_ids = match_model_labels(source, survey, given_class_names(options), trained.classes)
    else:
        names, label_ids = match_labels(source.class_names, survey, given_class_names(options))
    intensity, notices = choose_intensity(survey.sensors, options.intensity, trained.intensity, not trained.classes)

    seen = _seen_photos(surveys, options)
    if holdout_fraction is not None:
        held_out = replace(surveyor, options=replace(options, check_data=False), target="photo")(scored, "the holdout")
        hashes = held_out.photo_hashes() | surveys.get("eval", Survey()).photo_hashes()
        seen = replace(seen, held_out=hashes, holdout_fraction=holdout_fraction, holdout_name=eval_name)
    left_out = {key: set(each.faults) for key, each in surveys.items()}
    if "eval" in splits and split_role(options.eval_split) != "train":
        must_be_unseen = bool(holdout_fraction) and not with_train
        left_out["eval"] |= _trained_on(surveys["eval"], seen.trained, must_be_unseen, source)
    splits = {key: _without(records, left_out[key]) for key, records in splits.items()}
    source.notices += notices + few_images_notice(splits.get("eval"))
    unlabeled = None
    contents = [each.fingerprint() for each in surveys.values()]
    if labels.unlabeled is not None:
        records, file_hashes = usable_unlabeled(labels.unlabeled, source, splits["train"], scored, surveyor)
        if records:
            unlabeled = ImageRows(records, Decoder(ignore_exif=options.ignore_exif, intensity=intensity))
        contents += file_hashes
    log_notices(source.notices)
    decode = Decoder(label_ids=label_ids, mask_format=mask_format, ignore_exif=options.ignore_exif, intensity=intensity)
    return Data(
        rows={key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()},
        unlabeled=unlabeled,
        eval_name=eval_name,
        class_names=names,
        seen=seen,
        fingerprint=short_hash(ascii((contents, _stored_values(mask_format))).encode()),
        num_guesses=source.num_guesses,
        is_all_inside=source.is_all_inside,
        mask_format=mask_format,
        intensity=intensity,
        notices=source.notices,
        train_survey=surveys.get("train", survey),
    )


def _stored_values(mask_format: MaskFormat | None) -> list[int]:
    """Return the value of each class in the masks, which a colour map or a legend can change."""
    return list(mask_format.class_values) if mask_format else []


def _seen_photos(surveys: dict[str, Survey], options: DataOptions) -> SeenPhotos:
    train = surveys.get("train", Survey())
    sparse_labels = frozenset(photo.labelled for photo in train.photos.values() if options.is_sparse)
    return SeenPhotos(trained=train.photo_hashes() | options.seen.trained, sparse_labels=sparse_labels)


def _trained_on(scored: Survey, trained: frozenset[str], must_be_unseen: bool, source: Source) -> set[int]:
    """Return the indices of the photos to leave out of the score. If that would be all of them, it is none."""
    indices = scored.indices_among(trained)
    if not indices:
        return set()
    if len(indices) < len(scored.photos):
        listed = some(sorted(scored.photos[index].name for index in indices), 3)
        source.notices.append(f"{len(indices)} photos are left out of the score, since they are trained on: {listed}.")
        return indices
    if must_be_unseen:
        raise UserError("All of this holdout was trained on, so none of it can be held out now. Give other data.")
    source.notices.append("Every scored photo is also trained on, so the score is of training images, and is too high.")
    return set()


def _without(records: Records, left_out: Collection[int]) -> Records:
    if not left_out or isinstance(records, RecordStream):
        return records
    return select(records, [index for index in range(len(records)) if index not in left_out])


def load_photos(options: DataOptions, part: str = "eval", trained: Intensity | None = None) -> Data:
    """Return the photos of `find_photos`, read with a model's `trained` intensity or else with the set's own."""
    data = find_photos(options, part, trained)
    data.intensity, notices = choose_intensity(data.train_survey.sensors, options.intensity, trained)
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
    records = limit(records, options.max_train_samples if part == "train" else options.max_eval_samples)
    reading = replace(options, bands=options.intensity.over(trained).bands)
    survey = Surveyor(reading, "photo" if part == "train" else None)(records, part)
    _refuse_bad_files(source, {part: records}, {part: survey}, options)
    log_notices(source.notices)

    names = []
    if source.class_names and survey.labels.total() == survey.sizes.total() > 0:
        names = source.class_names
    label_ids = {label: index for index, label in enumerate(names)} or None
    decode = Decoder(label_ids=label_ids, ignore_exif=options.ignore_exif)
    rows = as_rows(_without(records, survey.faults), decode, options.skip_bad_files)
    data = Data(rows={part: rows}, eval_name=name, class_names=names, train_survey=survey, notices=source.notices)
    return replace(data, fingerprint=survey.fingerprint(), is_all_inside=source.is_all_inside)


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
    seen = SeenPhotos(trained=photos.train_survey.photo_hashes())
    data = replace(photos, rows={"train": train}, class_names=[], seen=seen)
    if options.holdout_fraction == 0:
        return replace(data, eval_name="no images", seen=replace(seen, holdout_fraction=0))
    data.rows["eval"] = sample_of(train, options.max_eval_samples or _PRETRAINING_EVAL_IMAGES)
    return replace(data, eval_name="a sample of the training images")


def log_notices(notices: Sequence[str]) -> None:
    for notice in notices:
        logger.warning(notice)


def _refuse_bad_files(
    source: Source, splits: dict[str, Records], surveys: dict[str, Survey], options: DataOptions
) -> None:
    """Raise an error that lists the unusable files. With `skip_bad_files` it is a notice, unless no file is left."""
    faults = all_faults(source, surveys)
    if faults:
        listed = some(faults, 10, "\n  ")
        if not options.skip_bad_files:
            advice = unlabeled_advice(faults) if "train" in splits else ""
            raise UserError(f"Some files cannot be used. Fix them, or give `--skip_bad_files`:\n  {listed}{advice}")
        source.notices.append(f"Skipped {len(faults)} files:\n  {listed}")
    for key, records in splits.items():
        if not isinstance(records, RecordStream) and len(records) == len(surveys[key].faults):
            raise UserError(f"The {key} split of {options.data} has no usable images.")
