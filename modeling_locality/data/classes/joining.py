"""Joins labels of several formats into one data set, by the names of their classes.

The first source decides the classes and the values that masks store for them. The masks of the other sources are
redrawn with those values, so a model that trained on mask images still reads them in the same way afterwards.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from ...core.errors import UserError, some
from ...transforms.masks import describe_value
from ..decoding.masks import MaskFormat, count_values, mask_name, record_mask
from ..records import Drawing, Record, Source, background_id, is_background, split_role
from .mask_classes import PLACEHOLDER_NAME, spelling
from .mask_rules import MaskClasses

_NO_CLASS = -1


def join_sources(source: Source, classes: MaskClasses, may_add: bool) -> tuple[Source, MaskClasses]:
    """Return the source together with its `others`, and its `classes` together with theirs if it `may_add` any."""
    names = list(classes.names)
    values = [0, 255] if classes.format.threshold else list(classes.format.class_values)
    ignored = list(classes.format.ignored) or [_NO_CLASS]
    spare_values = (value for value in count(max(values) + 1) if value not in ignored)
    splits: dict[str, list[Record]] = defaultdict(list, {name: list(each) for name, each in source.splits.items()})
    split_names = {split_role(name): name for name in splits if split_role(name)}
    layouts = [source.layout]
    for other in source.others:
        own_names = other.class_names or (other.legend.names if other.legend else names)
        matched = _match_names(own_names, names, other.layout, source.notices)
        if matched is None and other.num_guesses == sum(map(len, other.splits.values())):  # type: ignore[arg-type]
            source.notices.append(
                f"{other.num_guesses} guesses are left out, since their classes are {some(own_names)}."
            )
            continue
        if matched is None:
            raise UserError(
                f"The classes of the {source.layout} ({some(names)}) cannot be matched to those of {other.layout} "
                f"({some(own_names)}). Name the masks' values in order, with `--class_names` or in `classes.txt`."
            )
        if _are_placeholders(names) and len(names) == len(own_names) == 2 and may_add:
            names = list(own_names)
            matched = [*names]
        for name in matched:
            if name is not None and name not in names and may_add:
                names.append(name)
                values.append(next(spare_values))
        value_of = dict(zip([None, *names], [ignored[0], *values], strict=True))
        table = dict.fromkeys(other.ignored_values or [255], ignored[0])
        for stored in (range(len(matched)), other.legend.colors if other.legend else ()):
            table |= {value: value_of[name] for value, name in zip(stored, matched, strict=False) if name in value_of}
        for split, records in other.splits.items():
            for record in records:
                drawing = Drawing(mask_name(record), partial(_redraw, record, table, own_names))
                splits[split_names.get(split_role(split), split)].append(record._replace(mask=drawing))
        layouts.append(other.layout)

    mask_format = replace(classes.format, ignored=ignored)
    if len(names) > len(classes.names):
        mask_format = MaskFormat(num_labels=len(names), ignored=ignored, values=values, sparse=mask_format.sparse)
        mask_format = replace(mask_format, by_color=classes.format.by_color)
    layout = " with ".join(dict.fromkeys(layouts))
    return replace(source, layout=layout, splits=dict(splits), others=[], unlabelled=set()), MaskClasses(
        mask_format, names
    )


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(map(PLACEHOLDER_NAME.fullmatch, names))


def _match_names(own: Sequence[str], known: list[str], layout: str, notices: list[str]) -> list[str | None] | None:
    """Return the `known` name of each class, its own if it is new, or None to ignore it. Return None if unsure."""
    by_spelling = {spelling(name): name for name in known}
    shares_a_name = any(spelling(name) in by_spelling for name in own if not is_background(name))
    if len(own) == len(known) == 2 and spelling(own[1]) == spelling(known[1]):
        return list(known)
    if not shares_a_name and (_are_placeholders(own) or _are_placeholders(known)):
        if len(own) == len(known) and (len(own) == 2 or _are_placeholders(own)):
            return list(known)  # classes that have only numbers are taken in order
        return None
    index = 0 if known[0] == "0" else background_id(known)
    if index is None and any(map(is_background, own)):
        notices.append(f"No class is called `background`, so the background of {layout} is ignored.")
    background = None if index is None else known[index]
    return [background if is_background(name) else by_spelling.get(spelling(name), name) for name in own]


def _redraw(record: Record, table: Mapping[int, int], names: Sequence[str], by_color: bool) -> np.ndarray:
    stored, _ = record_mask(record, by_color=False)
    found = list(count_values(stored))
    unknown = [
        names[value] if 0 <= value < len(names) else describe_value(value) for value in found if value not in table
    ]
    if unknown:
        raise UserError(f"{mask_name(record)} holds {some(unknown)}, which is not one of the classes")
    values = np.array([table[value] for value in found], dtype=np.int32)
    is_narrow = values.min() >= 0 and values.max() <= 255
    return values.astype(np.uint8 if is_narrow else np.int32)[np.searchsorted(found, stored)]
