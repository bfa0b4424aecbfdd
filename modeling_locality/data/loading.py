"""The one loader: find the data, choose its splits, check it, and settle its classes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from torch.utils.data import ConcatDataset

from ..core.errors import UserError, some
from .classes.class_files import read_class_names
from .classes.matching import match_labels, require_targets, settle_masks
from .decoding.masks import MaskFormat
from .options import DataOptions, MaskOptions
from .records import LazyRecords, Records, RecordStream, Source
from .rows import Decoder, Rows, as_rows
from .sources.finding import find_source
from .splitting import choose_splits, eval_split, limit, photo_split, scored_split, select
from .survey import Survey, Surveyor, all_faults

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Data:
    """Checked splits under the keys `train` and `eval`, with their classes."""

    rows: dict[str, Rows]
    eval_name: str
    class_names: list[str]
    holdout_fraction: float | None = None
    mask_format: MaskFormat | None = None
    notices: list[str] = field(default_factory=list)


def load_labelled(
    options: DataOptions,
    masks: MaskOptions | None = None,
    *,
    with_train: bool = True,
    known_classes: Sequence[str] | None = None,
    known_format: MaskFormat | None = None,
) -> Data:
    """Load classification data, or segmentation data if `masks` is given.

    Args:
        with_train: Also load the training split. Without it, data that has a single split is scored whole.
        known_classes: A trained model's classes, which the data's labels are matched to.
        known_format: How that model's masks were read. It applies unless `masks` renumbers them in its own way.
    """
    source = find_source(options, choose=None if with_train else partial(scored_split, options=options))
    require_targets(source, options, wants_masks=masks is not None)
    splits, eval_name, holdout_fraction = choose_splits(source, options, with_train)
    if known_format and masks:
        known_format = None if masks.renumbers else known_format.also_ignoring(masks.ignore_index)
    surveyor = Surveyor(
        target="label" if masks is None else "mask",
        decode_photos=options.check_data,
        ignore_exif=options.ignore_exif,
        by_color=known_format.by_color if known_format else bool(masks and masks.color_map),
        collective=True,
    )
    survey = _drop_or_refuse_faults(source, splits, surveyor, options)
    given = read_class_names(options.class_names) if options.class_names else None

    mask_format = label_ids = None
    if masks is None:
        # Given beside a model's classes, the names say what the data calls each of them.
        names, label_ids = match_labels(source.class_names, survey, given or known_classes)
        if known_classes and len(names) != len(known_classes):
            raise UserError(f"`class_names` lists {len(names)} classes, but the model has {len(known_classes)}.")
    else:
        mask_format, names = settle_masks(source, survey, masks, known_classes or given, known_format)
    for notice in source.notices:
        logger.warning(notice)
    decode = Decoder(label_ids=label_ids, mask_format=mask_format, ignore_exif=options.ignore_exif)
    rows = {key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()}
    return Data(
        rows=rows,
        eval_name=eval_name,
        class_names=names,
        holdout_fraction=holdout_fraction,
        mask_format=mask_format,
        notices=source.notices,
    )


def load_photos(options: DataOptions, part: str = "eval") -> Data:
    """Load photos under the key `part`, with their labels if every one has a label.

    `eval` is the evaluation split or else the training one, `train` is the training split, and `all` is every split.
    """
    wants_all = part == "all" and not options.eval_split and not options.streaming
    choose = partial(photo_split, options=options, part=part)
    source = find_source(options, "unused") if wants_all else find_source(options, "optional", choose)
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
    surveyor = Surveyor(target=None, decode_photos=options.check_data, ignore_exif=options.ignore_exif)
    survey = _drop_or_refuse_faults(source, splits, surveyor, options)
    names = source.class_names if source.class_names and survey.labels.total() == survey.sizes.total() > 0 else []
    label_ids = {label: index for index, label in enumerate(names)} or None
    for notice in source.notices:
        logger.warning(notice)
    rows = as_rows(splits[part], Decoder(label_ids=label_ids, ignore_exif=options.ignore_exif), options.skip_bad_files)
    return Data(rows={part: rows}, eval_name=name, class_names=names, notices=source.notices)


def load_for_pretraining(options: DataOptions) -> Data:
    """Labels are optional. Where the data has them, and a split to score, the rows carry them."""
    source = find_source(options, "optional")
    scored = eval_split(source, options)
    if not source.has_masks and source.class_names and (scored or options.holdout_fraction):
        return load_labelled(options)
    if not source.has_masks and source.class_names:
        logger.warning("The data has no split to score k-NN accuracy on. `--holdout_fraction 0.1` makes one.")
    rows = load_photos(options, "train").rows["train"]
    decode = Decoder(ignore_exif=options.ignore_exif)
    splits = {"train": rows.records, "eval": limit(rows.records, options.max_eval_samples or 256)}
    unlabelled = {key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()}
    return Data(rows=unlabelled, eval_name="a sample of the training images", class_names=[])


def _drop_or_refuse_faults(
    source: Source, splits: dict[str, Records], surveyor: Surveyor, options: DataOptions
) -> Survey:
    surveys = {key: surveyor(records, key) for key, records in splits.items()}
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
    return reduce(Survey.merge, surveys.values(), Survey())
