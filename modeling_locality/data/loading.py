"""The one loader: find the data, choose its splits, check it, and settle its classes."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from torch.utils.data import ConcatDataset

from ..errors import UserError, some
from .class_files import read_class_names
from .mask_rules import decide_mask_format, require_known_values, require_same_encoding
from .masks import MaskFormat
from .options import DataOptions, MaskOptions
from .records import LazyRecords, Records, RecordStream, Source
from .rows import Decoder, Rows, as_rows
from .sources import find_source
from .splitting import DEFAULT_HOLDOUT, eval_split, hold_out, limit, select, train_split
from .survey import Survey, Surveyor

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
    source = find_source(options)
    require_targets(source, options, wants_masks=masks is not None)
    splits, eval_name, holdout_fraction = choose_splits(source, options, with_train)
    if known_format and masks:
        renumbers = dataclasses.replace(masks, ignore_index=None) != MaskOptions()
        known_format = None if renumbers else known_format.also_ignoring(masks.ignore_index)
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
    source = find_source(options, "unused" if wants_all else "optional")
    if source.bad_files:  # faults in labels and pairing are no obstacle here
        source.notices.append(f"Left out: {some(source.bad_files, 3, '; ')}.")
        source.bad_files = []
    records: Records
    if wants_all:
        name = "all"
        joined: ConcatDataset = ConcatDataset(list(source.splits.values()))  # type: ignore[arg-type]
        records = LazyRecords(joined.__getitem__, range(len(joined)))
    else:
        chosen = None if part == "train" else eval_split(source, options, needs_labels=False)
        name = chosen or train_split(source, options)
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
    rows = load_photos(options, "train").rows["train"]
    decode = Decoder(ignore_exif=options.ignore_exif)
    splits = {"train": rows.records, "eval": limit(rows.records, options.max_eval_samples or 256)}
    unlabelled = {key: as_rows(records, decode, options.skip_bad_files) for key, records in splits.items()}
    return Data(rows=unlabelled, eval_name="a sample of the training images", class_names=[])


def settle_masks(
    source: Source, survey: Survey, options: MaskOptions, wanted: Sequence[str] | None, known: MaskFormat | None = None
) -> tuple[MaskFormat, list[str]]:
    """The mask format and the class names. What the user should know is added to the source's notices."""
    mask_format, names = known, list(wanted or source.class_names or ())
    if mask_format is None:
        mask_format, names, notices = decide_mask_format(survey.pixels, survey.first_file, options, names)
        source.notices += notices
    else:
        require_same_encoding(mask_format, survey.pixels)
    require_known_values(mask_format, survey.first_file)
    if survey.num_turned:
        source.notices.append(
            f"{survey.num_turned} photos carry an EXIF rotation. They are turned upright, and their masks are taken "
            "to match that. Give `--ignore_exif` if the masks were drawn on the photos as stored."
        )
    return mask_format, names


def require_targets(source: Source, options: DataOptions, wants_masks: bool) -> None:
    if wants_masks and not source.has_masks:
        raise UserError(
            f"Found no masks in {options.data} (it looks like {source.layout}). Put photos in `images/` and masks "
            "with the same stems in `masks/`, or name the mask column with `--label_column`."
        )
    if source.has_masks and not wants_masks:
        raise UserError(
            f"{options.data} holds masks, not class labels. Use a segmentation recipe or model, or name a label "
            "column with `--label_column`."
        )
    if source.unlabelled == set(source.splits):
        cure = (
            f"No photo has a mask with its stem: {some(source.bad_files, 3, '; ')}."
            if wants_masks
            else "Put the images in one folder per class, add a `metadata.csv`, or give `--label_column`."
        )
        raise UserError(f"Found no labels in {options.data}. {cure}")


def choose_splits(
    source: Source, options: DataOptions, with_train: bool
) -> tuple[dict[str, Records], str, float | None]:
    """The records by key, a name for what is scored, and the share that was held out for it."""
    fraction = None
    scored = eval_split(source, options)
    if scored is None and not with_train and not options.holdout_fraction:
        scored = train_split(source, options)
        source.notices.append("The data has no validation or test split, so all of it is scored.")
    trained = train_split(source, options) if with_train or scored is None else None
    if unlabelled := {trained, scored} & source.unlabelled:
        raise UserError(f"The split {unlabelled.pop()!r} has no labels. Choose another with `--eval_split`.")
    splits = {key: source.splits[name] for key, name in (("train", trained), ("eval", scored)) if name}
    if scored is None or (scored == trained and not options.eval_split):
        fraction = options.holdout_fraction or DEFAULT_HOLDOUT
        splits["train"], splits["eval"] = hold_out(splits["train"], fraction)
        scored = f"{fraction:.0%} of {trained}, held out"
        if not options.holdout_fraction:
            source.notices.append(f"The data has no labelled validation or test split, so {scored}, is scored.")
    limits = {"train": options.max_train_samples, "eval": options.max_eval_samples}
    return {key: limit(splits[key], limits[key]) for key in splits if with_train or key == "eval"}, scored, fraction


def _drop_or_refuse_faults(
    source: Source, splits: dict[str, Records], surveyor: Surveyor, options: DataOptions
) -> Survey:
    surveys = {key: surveyor(records, key) for key, records in splits.items()}
    faults = [*source.bad_files, *(fault for survey in surveys.values() for fault in survey.faults.values())]
    if faults:
        listed = some(faults, 10, "\n  ")
        if not options.skip_bad_files:
            raise UserError(f"Some files cannot be used. Mend them, or give `--skip_bad_files`:\n  {listed}")
        source.notices.append(f"Skipped {len(faults)} files:\n  {listed}")
    for key, records in splits.items():
        if not isinstance(records, RecordStream):
            if bad := surveys[key].faults:
                splits[key] = select(records, [index for index in range(len(records)) if index not in bad])
            if len(records) == len(bad):
                raise UserError(f"The {key} split of {options.data} has no usable images.")
    return reduce(Survey.merge, surveys.values(), Survey())


def match_labels(
    found: Sequence[str] | None, survey: Survey, wanted: Sequence[str] | None
) -> tuple[list[str], Mapping[str, int]]:
    """The class names, and the id of each label. Labels meet `wanted` by name; bare numbers are ids into it."""
    names = list(wanted or found or ())
    if not names:
        raise UserError("A stream does not declare its classes here. List them with `--class_names`.")
    if len(names) < 2:
        raise UserError(f"The data has one class, {names[0]!r}. A classifier needs at least two.")
    ids = {name: index for index, name in enumerate(names)}
    if not survey.labels.keys() <= ids.keys() and not all(name.isdecimal() for name in names):
        ids |= {str(index): index for index in range(len(names)) if str(index) not in ids}
    cure = "`--class_names` lists the data's own labels in the order of the classes."
    if unknown := sorted(survey.labels.keys() - ids.keys()):
        raise UserError(
            f"The data's labels {some(unknown)} are not among the {len(names)} classes ({some(names)}). {cure}"
        )
    if repeated := [name for index, name in enumerate(names) if ids[name] != index and name in survey.labels]:
        raise UserError(f"Two classes are called {repeated[0]!r}, so that label is ambiguous. {cure}")
    return names, ids
