"""Infers from a whole data set's mask values how they become class ids."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...core.errors import UserError, some
from ...transforms.masks import COLOR, color_value, describe_value
from ..decoding.masks import MaskFormat, voc_color
from ..options import MaskOptions
from ..records import MAX_CLASSES
from ..survey import Survey
from .class_files import read_color_map

COCO_STUFF_IDS = [value for value in range(182) if value not in {11, 25, 28, 29, 44, 65, 67, 68, 70, 82, 90}]
_VOC_COLORS = [color_value(*voc_color(index)) for index in range(21)]
_VOC_BORDER = color_value(*voc_color(255))
_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)
VOC_CLASSES = _VOC_NAMES.split()


class MaskClasses(NamedTuple):
    format: MaskFormat
    names: list[str]


def are_voc_colors(values: Iterable[int]) -> bool:
    return set(values) <= {*_VOC_COLORS, _VOC_BORDER}


def infer_mask_classes(survey: Survey, options: MaskOptions, names: list[str], notices: list[str]) -> MaskClasses:
    """Return the classes of the surveyed masks, and add to `notices`. `names` is empty if nothing names them."""
    found = sorted(survey.pixels)
    if options.label_map == "threshold":
        return _threshold_classes(options, names)
    is_black_and_white = set(found) - {options.ignore_index} in ({0, 255}, {255})
    if is_black_and_white and len(names) in (0, 2) and not options.renumbers:
        notices.append("The masks hold only 0 and 255, so 255 is read as class 1. Nothing is ignored.")
        return _threshold_classes(options, names)
    if options.color_map:
        return _color_classes(found, options, names)
    colors = [value for value in found if value >= COLOR]
    if colors and not options.label_map:
        if not are_voc_colors(found):
            raise UserError(
                f"The masks are in colour ({survey.first_file[colors[0]]} holds {describe_value(colors[0])}; "
                f"{len(found)} colours in all). Give `--color_map FILE`, with a name and a colour per line, or "
                "`--label_map compact` to number the colours found."
            )
        notices.append("The masks' colours are those of the PASCAL VOC palette, so they are read as its ids.")
        return _color_classes(found, options, names)
    bright = sum(survey.pixels[value] for value in range(240, 256))
    between = sum(survey.pixels[value] for value in range(16, 240))
    has_blurred_edges = bright > max(survey.pixels[255], between) and max(found) <= 255
    if has_blurred_edges and not options.renumbers and not names:
        raise UserError(
            f"The masks look like 0/255 with blurred edges ({len(found)} grey levels), as JPEG or resizing leaves "
            "them. Give `--label_map threshold`, or `--class_names` if these levels really are classes."
        )
    return _id_classes(survey, options, names, notices)


def _threshold_classes(options: MaskOptions, names: list[str]) -> MaskClasses:
    if len(names) not in (0, 2):
        raise UserError(f"Two-level masks have 2 classes, but {len(names)} class names were given.")
    mask_format = MaskFormat(num_labels=2, ignored=[], threshold=True).also_ignoring(options.ignore_index)
    return MaskClasses(mask_format, names or ["background", "object"])


def _id_classes(survey: Survey, options: MaskOptions, names: list[str], notices: list[str]) -> MaskClasses:
    """Return the classes of masks that store class ids, or values that `label_map` renumbers."""
    found = sorted(survey.pixels)
    shift = int(options.reduce_labels)
    ignored = set() if options.ignore_index is None else {options.ignore_index}
    if options.reduce_labels:
        ignored.add(0)
    can_255_be_a_class = len(names) >= 256 or max(set(found) - ignored, default=0) > 255
    if options.label_map != "compact" and not can_255_be_a_class:
        ignored.add(255)
    kept = [value for value in found if value not in ignored]
    if not kept:
        raise UserError(f"Every mask pixel is ignored (the values are {some(found)}). Check `--ignore_index`.")
    values = {"compact": kept, "coco_stuff": COCO_STUFF_IDS}.get(options.label_map or "")
    if names and values is None and options.ignore_index == len(names) - 1 + shift:
        names = names[:-1]  # the last name is that of the ignored value
    count = len(values or names) or max(kept) + 1 - shift
    if count < 2:
        raise UserError(
            f"The masks hold a single class (their values are {some(found)}). Check `--ignore_index`. Masks whose "
            "shapes are in the alpha channel must be saved as grey images."
        )
    if count > MAX_CLASSES:
        raise UserError(
            f"{survey.first_file[kept[-1]]} holds {describe_value(kept[-1])}, which would make {count} classes. "
            f"Give `--ignore_index {kept[-1]}` if it marks unlabelled pixels, or `--label_map compact`."
        )
    if names and len(names) != count:
        raise UserError(f"`label_map` gives {count} classes, but {len(names)} class names were given.")

    if count == 2 and options.ignore_index is None and 255 in found and 255 in ignored:
        notices.append(f"255 is ignored (see {survey.first_file[255]}). If it marks the object there, store it as 1.")
    if not options.renumbers and not names:
        if len(kept) > 150 and set(kept) <= set(COCO_STUFF_IDS):
            notices.append("These look like raw COCO-Stuff ids. `--label_map coco_stuff` gives its 171 classes.")
        elif 2 * len(kept) < count:
            notices.append(f"Only {len(kept)} of the ids 0-{count - 1} occur. `--label_map compact` renumbers them.")
    mask_format = MaskFormat(num_labels=count, ignored=sorted(ignored), values=values, shift=shift)
    return MaskClasses(mask_format, names or list(map(describe_value, values or range(count))))


def _color_classes(found: Sequence[int], options: MaskOptions, names: list[str]) -> MaskClasses:
    """Return the classes of masks whose colours are listed in a colour map, or are those of PASCAL VOC."""
    if options.color_map in (None, "voc"):
        if not names and (options.color_map == "voc" or _VOC_BORDER in found):
            names = VOC_CLASSES
        elif not names:
            names = list(map(str, range(1 + max(map(_VOC_COLORS.index, found)))))
        values = [color_value(*voc_color(index)) for index in range(len(names))]
        ignored = [_VOC_BORDER]
    else:
        listed_names, values = read_color_map(str(options.color_map))
        names = names or listed_names
        ignored = []
    if options.ignore_index == len(names) == len(values) - 1:
        names = [*names, "ignored"]  # these are a trained model's classes, which lack the map's ignored last line
    if len(names) != len(values):
        raise UserError(f"The colour map has {len(values)} classes, but {len(names)} class names were given.")
    if options.ignore_index is not None and 0 <= options.ignore_index < len(values):
        ignored.append(values[options.ignore_index])
        if options.ignore_index == len(values) - 1:
            values.pop()
    mask_format = MaskFormat(num_labels=len(values), ignored=ignored, values=values, by_color=True)
    return MaskClasses(mask_format, names[: len(values)])
