"""The classes of clicks and scribbles, where unmarked pixels are ignored and there is no implicit background."""

import re
from dataclasses import replace

from ...core.errors import UserError, some
from ...models import IGNORE
from ..decoding.masks import MaskFormat
from ..options import MaskOptions
from ..records import Source
from ..survey import Survey
from .mask_rules import MaskClasses

_UNMARKED_NAME = re.compile(r"_*(0|background|unlabell?ed|unmarked|void|none)_*", re.IGNORECASE)
_SPARSE_SHARE = 0.95  # of the pixels, at least, are unmarked in a set that looks sparse


def is_unmarked_name(name: str) -> bool:
    return _UNMARKED_NAME.fullmatch(name) is not None


def with_unmarked_name(names: list[str], survey: Survey, options: MaskOptions) -> list[str]:
    """Return the names of the values in scribble images, from 0 on. The given `names` may start at 0 or at 1."""
    if not names or options.color_map or options.reduce_labels:
        return names
    marks = survey.pixels.keys() - {0, options.ignore_index, None if options.label_map == "compact" else 255}
    return names if is_unmarked_name(names[0]) and len(names) > len(marks) else ["unmarked", *names]


def ignoring_zero(classes: MaskClasses) -> MaskClasses:
    """Return the classes without the one that masks store as 0, and with that value ignored."""
    name_of = dict(zip(classes.format.class_values, classes.names, strict=True))
    name_of.pop(0, None)
    ignored = sorted({0, *classes.format.ignored})
    mask_format = MaskFormat(num_labels=len(name_of), ignored=ignored, values=list(name_of))
    return MaskClasses(replace(mask_format, by_color=classes.format.by_color), list(name_of.values()))


def require_two_marked_classes(classes: MaskClasses, survey: Survey) -> None:
    ids = set(map(classes.format.class_id, survey.pixels))
    marked = [name for index, name in enumerate(classes.names) if index in ids]
    if len(marked) < 2:
        raise UserError(
            "With points or `sparse_labels`, unmarked pixels are ignored, so at least two classes must be marked; "
            f"found {some(marked) or 'fewer'}. Also mark what surrounds the objects, as a class like `background`."
        )


def sparse_notice(source: Source, survey: Survey, mask_format: MaskFormat) -> list[str]:
    """Return a notice if labels that are read as dense look like clicks or scribbles."""
    share = survey.pixels[0] / max(survey.pixels.total(), 1)
    marked = set(map(mask_format.class_id, survey.pixels.keys() - {0})) - {IGNORE}
    looks_sparse = source.has_mostly_strokes or (share >= _SPARSE_SHARE and len(marked) > 1 and not source.num_guesses)
    if not looks_sparse or mask_format.class_id(0) == IGNORE:
        return []
    return [
        f"{share:.1%} of the pixels are unmarked, and count as a class. If the labels are clicks or scribbles, give "
        "`--sparse_labels` to ignore those pixels."
    ]
