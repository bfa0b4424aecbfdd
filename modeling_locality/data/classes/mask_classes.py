"""Settling a data set's mask classes, and matching them to a trained model's by name."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...core.errors import UserError, some
from ..decoding.masks import COLOR, MaskFormat, describe_value
from ..options import MaskOptions
from ..records import Source, distinct_names, is_background
from ..survey import Survey
from .color_maps import read_color_map
from .mask_rules import COCO_STUFF_IDS, are_voc_colors, decide_mask_format, require_known_values, require_same_encoding

_ABSENT = -1000  # and below: stand-ins for the values of a model's classes that the data lacks


class MaskClasses(NamedTuple):
    format: MaskFormat
    names: list[str]


def reads_by_color(source: Source, survey: Survey, options: MaskOptions, data_version: int) -> bool:
    """Say whether masks that were surveyed by their palettes' indices must be read by their colours instead."""
    conflict = survey.palettes.conflict()
    if not conflict or options.label_map == "indices" or data_version == 1 or source.mask_values is not None:
        return False
    if options.label_map is None and not survey.palettes.colors_are_classes():
        raise UserError(
            f"{conflict} Give `--label_map indices` if the indices are the classes, or `--label_map compact` if the "
            "colours are."
        )
    source.notices.append(f"{conflict} So they are read by colour. `--label_map indices` reads their indices.")
    return True


def _layouts_classes(source: Source, options: MaskOptions, given: Sequence[str] | None) -> MaskClasses:
    """Return the classes that the layout fixes. `given` puts them in another order, or else renames them."""
    names, values = list(source.class_names or ()), list(source.mask_values or ())
    if given and len(given) == len(names) - 1 and is_background(names[0]) and not any(map(is_background, given)):
        given = [names[0], *given]
    if given and len(given) != len(names):
        raise UserError(f"The data has {len(names)} classes ({some(names)}), but {len(given)} class names were given.")
    if given and set(given) == set(names):
        values = [values[names.index(name)] for name in given]
    stored = None if values == list(range(len(values))) else values
    mask_format = MaskFormat(num_labels=len(names), ignored=list(source.ignored_values), values=stored)
    return MaskClasses(mask_format.also_ignoring(options.ignore_index), list(given or names))


def _own_classes(
    source: Source, survey: Survey, options: MaskOptions, given: Sequence[str] | None, by_color: bool
) -> MaskClasses:
    names = list(given or source.class_names or ())
    if source.mask_values is not None and not options.renumbers:
        return _layouts_classes(source, options, given)
    if source.mask_values is not None and options.reduce_labels and not given and is_background(names[0]):
        names = names[1:]
    if source.has_stuff_train_ids and options.label_map == "coco_stuff":
        return MaskClasses(MaskFormat(num_labels=len(COCO_STUFF_IDS)), names or list(map(str, COCO_STUFF_IDS)))
    if by_color and not options.renumbers and max(survey.pixels) >= COLOR and not are_voc_colors(survey.pixels):
        if names:
            raise UserError("The masks are read by colour, so their class names need colours. Give `--color_map FILE`.")
        options = dataclasses.replace(options, label_map="compact")
    mask_format, names, notices = decide_mask_format(survey.pixels, survey.first_file, options, names)
    source.notices += notices
    return MaskClasses(dataclasses.replace(mask_format, by_color=mask_format.by_color or by_color), names)


def _are_names(names: Sequence[str]) -> bool:
    """Tell names from the numbers and colours that stand in for them."""
    return not all(re.fullmatch(r"\d+|#[0-9a-f]{6}|(LABEL_|class )\d+|background|object", name) for name in names)


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def _renumbered(own: MaskClasses, model_names: list[str], survey: Survey) -> MaskFormat:
    """Return the format that gives each of the data's classes the id of the model's class of that name."""
    by_spelling = {_spelling(name): name for name in model_names}
    matched = [name if name in model_names else by_spelling.get(_spelling(name), name) for name in own.names]
    if matched == model_names:
        return own.format
    occurring = {own.format.class_id(value) for value in survey.pixels}
    unknown = [name for index, name in enumerate(matched) if name not in model_names and index in occurring]
    if unknown or own.format.threshold or len(set(matched)) < len(matched):
        raise UserError(
            f"The data's classes {some(unknown or own.names)} are not among the model's ({some(model_names)}), so no "
            "score would mean anything. If they are its classes under other names, give `--class_names` with the "
            "model's name for each of the data's classes, in the data's order."
        )
    stored = own.format.values or range(own.format.shift, own.format.shift + len(matched))
    value_of = dict(zip(matched, stored, strict=True))
    values = [value_of.get(name, _ABSENT - index) for index, name in enumerate(model_names)]
    return dataclasses.replace(own.format, num_labels=len(values), values=values, shift=0)


def _by_name(
    source: Source,
    survey: Survey,
    options: MaskOptions,
    given: Sequence[str] | None,
    by_color: bool,
    model_names: list[str],
    trained: MaskFormat | None,
) -> MaskFormat:
    if trained and not options.renumbers and source.mask_values is None:  # read the masks as training did
        beyond = [value for value in trained.ignored if trained.num_labels + trained.shift <= value != 255]
        ignore_index = next(iter(beyond), None) if options.ignore_index is None else options.ignore_index
        options = MaskOptions(ignore_index=ignore_index, reduce_labels=trained.shift == 1)
    own = _own_classes(source, survey, options, given, by_color)
    mask_format = _renumbered(own, model_names, survey)
    ignored_class = trained.ignored_class if trained else None
    if ignored_class is None or mask_format.threshold:
        return mask_format
    value = mask_format.values[ignored_class] if mask_format.values else ignored_class + mask_format.shift
    return dataclasses.replace(mask_format, ignored=sorted({*mask_format.ignored, value}))


def _by_id(
    source: Source, survey: Survey, options: MaskOptions, by_color: bool, names: list[str], trained: MaskFormat | None
) -> MaskFormat:
    if trained and source.has_stuff_train_ids and trained.values == COCO_STUFF_IDS:
        return MaskFormat(num_labels=len(names))
    # Renumbering what this split happens to hold would shift the classes that it lacks.
    repeats_training = trained and trained.values and set(survey.pixels) <= {*trained.values, *trained.ignored}
    if trained and (not options.renumbers or (options.label_map == "compact" and repeats_training)):
        if by_color and not trained.by_color:
            raise UserError(
                "The model trained on class ids, not colours. Give `--color_map`, or `--label_map indices`."
            )
        require_same_encoding(trained, survey.pixels)
        return trained.also_ignoring(options.ignore_index)
    mask_format = _own_classes(source, survey, options, names, by_color).format
    if options.label_map == "compact":
        pairs = [
            f"{describe_value(value)} is {name}" for value, name in zip(mask_format.values or (), names, strict=False)
        ]
        source.notices.append(f"The masks' values meet the model's classes in their order: {some(pairs)}.")
    return mask_format


def settle_masks(
    source: Source,
    survey: Survey,
    options: MaskOptions,
    given: Sequence[str] | None,
    by_color: bool = False,
    model_names: Sequence[str] | None = None,
    trained: MaskFormat | None = None,
) -> MaskClasses:
    """Return the mask format and the class names. What the user should know is added to the source's notices.

    Args:
        given: The user's names for the data's classes.
        by_color: Whether palette masks were surveyed by their colours.
        model_names: The classes of a model to score, which the result then has.
        trained: How that model's masks were read.
    """
    if model_names is None:
        classes = _own_classes(source, survey, options, given, by_color)
        if source.mask_values is not None and len(survey.pixels) < 2:
            raise UserError("The masks hold a single class. Check that the outlines are in the photos' pixels.")
    else:
        names = distinct_names(model_names)
        declared = given or source.class_names
        if not declared and options.color_map not in (None, "voc"):
            declared = read_color_map(str(options.color_map))[0]
        has_same_names = (
            list(declared or ())[: len(names)] == names and source.mask_values is None and not options.renumbers
        )
        if source.mask_values is not None and not _are_names(names) and not given:
            given = names if _are_names(declared or ()) else None  # nothing but their order can match them
        if source.mask_values is not None or (_are_names(declared or ()) and _are_names(names) and not has_same_names):
            mask_format = _by_name(source, survey, options, given, by_color, names, trained)
        else:
            mask_format = _by_id(source, survey, options, by_color, names, trained)
        if _are_names(declared or ()) != _are_names(names):
            nameless = "The masks name" if _are_names(names) else "The model names"
            source.notices.append(f"{nameless} no classes, so the data's are taken to be the model's, in order.")
        classes = MaskClasses(mask_format, names)
    require_known_values(classes.format, survey.first_file)
    if survey.num_turned:
        source.notices.append(
            f"{survey.num_turned} photos carry an EXIF rotation. They are turned upright, and their masks are taken "
            "to match that. Give `--ignore_exif` if the masks were drawn on the photos as stored."
        )
    return classes
