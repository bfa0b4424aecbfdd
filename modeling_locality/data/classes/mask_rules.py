"""Deciding, once for a whole data set, how its mask values become class ids."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ...core.errors import UserError, some
from ..decoding.masks import COLOR, MaskFormat, color_value, describe_value, voc_color
from ..options import MaskOptions
from ..records import MAX_CLASSES
from .color_maps import read_color_map

COCO_STUFF_IDS = [value for value in range(182) if value not in {11, 25, 28, 29, 44, 65, 67, 68, 70, 82, 90}]
_VOC_COLORS = [color_value(*voc_color(index)) for index in range(21)]
_VOC_BORDER = color_value(*voc_color(255))
VOC_CLASSES = [
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
]


def are_voc_colors(values: Iterable[int]) -> bool:
    return set(values) <= {*_VOC_COLORS, _VOC_BORDER}


def decide_mask_format(
    pixels: Counter[int], first_file: Mapping[int, str], options: MaskOptions, names: Sequence[str] | None
) -> tuple[MaskFormat, list[str], list[str]]:
    """Return the format, the class names and notices, from how many `pixels` hold each value and where it first is."""
    found = sorted(pixels)
    colors = [value for value in found if value >= COLOR]
    if options.label_map == "threshold":
        return (*_threshold_format(options, names), [])
    if not options.renumbers and _is_binary(found, options.ignore_index, names):
        notice = "The masks hold only 0 and 255, so 255 is read as class 1. Nothing is ignored."
        return (*_threshold_format(options, names), [notice])
    if options.color_map:
        return (*_color_format(found, options, names), [])
    if colors and not options.label_map:
        if not are_voc_colors(found):
            raise UserError(
                f"The masks are in colour ({first_file[colors[0]]} holds {describe_value(colors[0])}; "
                f"{len(found)} colours in all). Give `--color_map FILE`, with a name and a colour per line, or "
                "`--label_map compact` to number the colours found."
            )
        notice = "The masks' colours are those of the PASCAL VOC palette, so they are read as its ids."
        return (*_color_format(found, options, names), [notice])
    if not options.renumbers and not names and _has_soft_edges(pixels):
        raise UserError(
            f"The masks look like 0/255 with blurred edges ({len(found)} grey levels), as JPEG or resizing leaves "
            "them. Give `--label_map threshold`, or `--class_names` if these levels really are classes."
        )
    return _id_format(found, first_file, options, list(names or ()))


def _threshold_format(options: MaskOptions, names: Sequence[str] | None) -> tuple[MaskFormat, list[str]]:
    if names and len(names) != 2:
        raise UserError(f"Two-level masks have 2 classes, but {len(names)} class names were given.")
    ignored = [] if options.ignore_index is None else [options.ignore_index]
    return MaskFormat(num_labels=2, ignored=ignored, threshold=True), list(names or ("background", "object"))


def _ignored_values(found: list[int], options: MaskOptions, num_names: int) -> set[int]:
    """What the options ignore, and 255 unless it can be a class."""
    ignored = set() if options.ignore_index is None else {options.ignore_index}
    if options.reduce_labels:
        ignored.add(0)
    needs_more_than_a_byte = num_names >= 256 or any(value > 255 for value in set(found) - ignored)
    if options.label_map != "compact" and not needs_more_than_a_byte:
        ignored.add(255)
    return ignored


def _id_format(
    found: list[int], first_file: Mapping[int, str], options: MaskOptions, names: list[str]
) -> tuple[MaskFormat, list[str], list[str]]:
    shift = 1 if options.reduce_labels else 0
    ignored = _ignored_values(found, options, len(names))
    kept = [value for value in found if value not in ignored]
    if not kept:
        raise UserError(f"Every mask pixel is ignored (the values are {some(found)}). Check `--ignore_index`.")
    values = {"compact": kept, "coco_stuff": COCO_STUFF_IDS}.get(options.label_map or "")
    if names and values is None and options.ignore_index == len(names) - 1 + shift:
        names = names[:-1]  # the list ends with a name for the ignored value
    count = len(values or names) or max(kept) + 1 - shift
    if count < 2:
        raise UserError(
            f"The masks hold a single class (their values are {some(found)}). Check `--ignore_index`. Masks whose "
            "shapes are in the alpha channel must be saved as grey images."
        )
    if count > MAX_CLASSES:
        raise UserError(
            f"{first_file[kept[-1]]} holds {describe_value(kept[-1])}, which would make {count} classes. "
            f"Give `--ignore_index {kept[-1]}` if it marks unlabelled pixels, or `--label_map compact`."
        )
    if names and len(names) != count:
        raise UserError(f"`label_map` gives {count} classes, but {len(names)} class names were given.")

    notices = []
    if count == 2 and options.ignore_index is None and 255 in found and 255 in ignored:
        notices.append(f"255 is ignored (see {first_file[255]}). If it marks the object there, store it as 1.")
    if not options.renumbers and not names:
        if len(kept) > 150 and set(kept) <= set(COCO_STUFF_IDS):
            notices.append("These look like raw COCO-Stuff ids. `--label_map coco_stuff` gives its 171 classes.")
        elif 2 * len(kept) < count:
            notices.append(f"Only {len(kept)} of the ids 0-{count - 1} occur. `--label_map compact` renumbers them.")
    mask_format = MaskFormat(num_labels=count, ignored=sorted(ignored), values=values, shift=shift)
    return mask_format, names or [describe_value(value) for value in values or range(count)], notices


def _is_binary(found: list[int], ignore: int | None, names: Sequence[str] | None) -> bool:
    values = set(found) - {ignore}
    is_black_and_white = values in ({0, 255}, {255})
    has_two_classes = not names or len(names) == 2
    return is_black_and_white and has_two_classes and ignore != 255


def _has_soft_edges(pixels: Counter[int]) -> bool:
    bright = sum(count for value, count in pixels.items() if 240 <= value <= 255)
    dark = sum(count for value, count in pixels.items() if value <= 15)
    between = pixels.total() - bright - dark
    return any(240 <= value < 255 for value in pixels) and max(pixels) <= 255 and bright > between


def _color_format(found: list[int], options: MaskOptions, names: Sequence[str] | None) -> tuple[MaskFormat, list[str]]:
    if options.color_map in (None, "voc"):
        is_voc = options.color_map == "voc" or _VOC_BORDER in found
        count = 21 if is_voc else 1 + max(_VOC_COLORS.index(value) for value in found)
        own_names = VOC_CLASSES if is_voc else [str(index) for index in range(count)]
        values, ignored = [color_value(*voc_color(index)) for index in range(len(names or own_names))], [_VOC_BORDER]
    else:
        own_names, values = read_color_map(str(options.color_map))
        ignored = []
    names = list(names or own_names)
    if options.ignore_index == len(names) == len(values) - 1:
        names.append("ignored")  # a trained model's classes, which lack the map's last line
    if len(names) != len(values):
        raise UserError(f"The colour map has {len(values)} classes, but {len(names)} class names were given.")
    if options.ignore_index is not None and 0 <= options.ignore_index < len(values):
        ignored.append(values[options.ignore_index])
        if options.ignore_index == len(values) - 1:
            names, values = names[:-1], values[:-1]
    return MaskFormat(num_labels=len(values), ignored=ignored, values=values, by_color=True), names


def require_same_encoding(known: MaskFormat, pixels: Counter[int]) -> None:
    """Two-class masks store the object as 1 or as 255, and each rule would read the other kind as empty."""
    if known.threshold and max(pixels, default=0) == 1:
        raise UserError("The model trained on masks of 0 and 255, but these hold 0 and 1. Give `--label_map compact`.")
    if not known.threshold and known.num_labels == 2 and not known.values and set(pixels) == {0, 255}:
        raise UserError(
            "The model trained on masks of 0 and 1, but these hold 0 and 255. Give `--label_map threshold`."
        )


def require_known_values(mask_format: MaskFormat, first_file: Mapping[int, str]) -> None:
    outside = sorted(value for value in first_file if mask_format.class_id(value) is None)
    if not outside:
        return
    value = outside[0]
    if mask_format.by_color:
        cure = "Add it to the colour map; `--ignore_index` with its class id then ignores it."
    else:
        cure = f"Give `--ignore_index {value}` if it marks unlabelled pixels, or more `--class_names`."
        if outside == [mask_format.num_labels] and not mask_format.shift:
            cure += " If 0 means unlabelled and classes start at 1, give `--reduce_labels`."
    others = f" So are {some([describe_value(other) for other in outside[1:]])}." if outside[1:] else ""
    raise UserError(
        f"{first_file[value]} holds {describe_value(value)}, which is outside the {mask_format.num_labels} "
        f"classes.{others} {cure}"
    )
