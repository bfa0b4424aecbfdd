"""Settling a data set's classes, and which of them each label or mask value means."""

from collections.abc import Mapping, Sequence

from ...core.errors import UserError, some
from ..decoding.masks import MaskFormat
from ..options import DataOptions, MaskOptions
from ..records import Source, distinct_names
from ..survey import Survey
from .mask_rules import decide_mask_format, require_known_values, require_same_encoding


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
            else "Put the images in one folder per class, add a `metadata.csv`, or give `--label_column`. "
            "(`analyze`, `predict` and DINO need no labels.)"
        )
        raise UserError(f"Found no labels in {options.data}. {cure}")


def match_labels(
    found: Sequence[str] | None, survey: Survey, wanted: Sequence[str] | None
) -> tuple[list[str], Mapping[str, int]]:
    """The class names, and the id of each label. Labels meet `wanted` by name; bare numbers are ids into it."""
    given = list(wanted or found or ())
    names = distinct_names(given)
    if not names:
        raise UserError("A stream does not declare its classes here. List them with `--class_names`.")
    if len(names) < 2:
        raise UserError(f"The data has one class, {names[0]!r}. A classifier needs at least two.")
    ids = {name: index for index, name in enumerate(names)}
    if not survey.labels.keys() <= ids.keys() and not all(name.isdecimal() for name in names):
        ids |= {str(index): index for index in range(len(names)) if str(index) not in ids}
    cure = "`--class_names` lists the data's own labels in the order of the classes."
    unknown = sorted(survey.labels.keys() - ids.keys())
    if unknown:
        raise UserError(
            f"The data's labels {some(unknown)} are not among the {len(names)} classes ({some(names)}). {cure}"
        )
    # Data that declares both namesakes tells them apart as we do.
    namesakes = [name for name, told in zip(given, names, strict=True) if name != told and told not in (found or ())]
    repeated = [name for name in namesakes if name in survey.labels]
    if repeated:
        raise UserError(f"Two classes are called {repeated[0]!r}, so that label is ambiguous. {cure}")
    return names, ids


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
