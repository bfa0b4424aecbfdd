"""Decides the classes of a classification data set, and the class id of each label."""

import re
from collections.abc import Mapping, Sequence

from ...core.errors import UserError, some
from ..options import DataOptions
from ..records import Source, distinct_names
from ..survey import Survey


def require_targets(source: Source, options: DataOptions, wants_masks: bool) -> None:
    if wants_masks and not source.has_masks:
        raise UserError(
            f"Found no masks in {options.data} (it looks like {source.layout}). Put photos in `images/` and masks "
            "with the same stems in `masks/`, or keep a COCO, YOLO or LabelMe export as it was downloaded. In a table, "
            "name the mask column with `--label_column`."
        )
    if source.has_masks and not wants_masks:
        raise UserError(
            f"{options.data} holds masks, not class labels. Use a segmentation recipe or model, or name a label "
            "column with `--label_column`."
        )
    if source.unlabelled == set(source.splits):
        advice = "Put the images in one folder per class, add a `metadata.csv`, or give `--label_column`. "
        advice += "(`analyze`, `predict` and DINO need no labels.)"
        if wants_masks:
            advice = f"No photo has a mask with its stem: {some(source.bad_files, 3, '; ')}."
        raise UserError(f"Found no labels in {options.data}. {advice}")


def match_labels(
    found: Sequence[str] | None, survey: Survey, wanted: Sequence[str] | None
) -> tuple[list[str], Mapping[str, int]]:
    """Return the class names, which are `wanted` or else `found`, and each label's id. A bare number may be an id."""
    given = list(wanted or found or ())
    names = distinct_names(given)
    if not names:
        raise UserError("A stream does not declare its classes here. List them with `--class_names`.")
    if len(names) < 2:
        raise UserError(f"The data has one class, {names[0]!r}. A classifier needs at least two.")
    ids = {name: index for index, name in enumerate(names)}
    ids = {re.sub(r"^(\d+)\.0+$", r"\1", name): index for name, index in ids.items()} | ids
    if not survey.labels.keys() <= ids.keys() and not all(re.fullmatch(r"\d+(\.0+)?", name) for name in names):
        ids |= {str(index): index for index in range(len(names)) if str(index) not in ids}
    advice = "`--class_names` lists the data's own labels in the order of the classes."
    unknown = sorted(survey.labels.keys() - ids.keys())
    if unknown:
        raise UserError(
            f"The data's labels {some(unknown)} are not among the {len(names)} classes ({some(names)}). {advice}"
        )
    for name, renamed in zip(given, names, strict=True):
        # A repeated name is safe if the data lists it twice too, since its second class is then renamed alike.
        if name != renamed and name in survey.labels and renamed not in (found or ()):
            raise UserError(f"Two classes are called {name!r}, so that label is ambiguous. {advice}")
    return names, ids


def match_model_labels(
    source: Source, survey: Survey, given: Sequence[str] | None, model_names: Sequence[str]
) -> tuple[list[str], Mapping[str, int]]:
    """Return a classifier's class names and each label's id, using the `--class_names` that the user has `given`."""
    if not given:
        names, ids = match_labels(source.class_names, survey, model_names)
        if survey.labels and all(label.isdecimal() and label not in names for label in survey.labels):
            source.notices.append("The labels are bare numbers, so they are taken to be the model's class ids.")
        return names, ids
    names, ids = match_labels(source.class_names, survey, given)
    model_ids = {name: index for index, name in enumerate(distinct_names(model_names))}
    if set(names) <= model_ids.keys():
        return list(model_ids), {label: model_ids[names[index]] for label, index in ids.items()}
    if len(names) != len(model_names):
        raise UserError(f"`class_names` lists {len(names)} classes, but the model has {len(model_names)}.")
    return names, ids
