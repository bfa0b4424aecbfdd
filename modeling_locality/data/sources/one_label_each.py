"""Gives each photo one label, where a folder has labels in several formats or has predictions among them.

A person's label beats a guess, and two labels that people made for one photo are refused.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...core.errors import UserError
from ..decoding.masks import mask_name
from ..options import DataOptions
from ..records import SCORED_ROLES, Record, Source, split_role
from ..survey import Surveyor


class _Entry(NamedTuple):
    source: int  # its source's index
    split: str
    record: Record


def one_label_each(sources: Sequence[Source], copies: Container[str], options: DataOptions) -> Source:
    """Return the source whose classes come first, with the photos that have no labels, and with the rest as `others`.

    Args:
        copies: The paths of the copies of photos that `predict` wrote beside its polygons.
    """
    entries = [
        _Entry(index, split, record)
        for index, source in enumerate(sources)
        for split, records in source.splits.items()
        for record in records
    ]
    kept = [entry for group in _group_by_photo(entries, options) for entry in _choose(group, copies)]
    by_people = {entry.source for entry in kept if entry.record.is_labelled and not entry.record.is_guess}
    used = {entry.source for entry in kept if entry.record.is_labelled}
    order = sorted(used, key=lambda index: (index not in by_people, index)) or [0]

    splits: dict[int, dict[str, list[Record]]] = {index: defaultdict(list) for index in order}
    for entry in sorted(kept, key=lambda entry: entry.record.name.split("/")):
        splits[entry.source if entry.record.is_labelled else order[0]][entry.split].append(entry.record)
    first, *others = (replace(sources[index], splits=dict(splits[index]), unlabelled=set()) for index in order)
    first.others = others
    first.notices = [notice for source in sources for notice in source.notices]
    first.bad_files = [fault for source in sources for fault in source.bad_files]
    return first


def _group_by_photo(entries: list[_Entry], options: DataOptions) -> list[list[_Entry]]:
    """Group the entries by their pixels. A photo without labels is decoded only if a labelled one has its stem."""
    stems = {Path(entry.record.name).stem for entry in entries if entry.record.is_labelled}
    decoded = {entry.record.image: entry.record for entry in entries if Path(entry.record.name).stem in stems}
    photos = Surveyor(replace(options, check_data=True), "photo")(list(decoded.values()), "the photos").photos
    pixels = {image: photos[index].pixels for index, image in enumerate(decoded) if index in photos}
    groups = defaultdict(list)
    for entry in entries:
        groups[pixels.get(entry.record.image, entry.record.image)].append(entry)
    return list(groups.values())


def _choose(group: list[_Entry], copies: Container[str]) -> list[_Entry]:
    """Return what to keep of one photo's entries. One that is only our copy, and has no label, is dropped."""
    by_people = [entry for entry in group if entry.record.is_labelled and not entry.record.is_guess]
    guesses = [entry for entry in group if entry.record.is_guess]
    originals = [entry for entry in group if entry.record.image not in copies]
    if len(by_people) > 1:
        if len({entry.source for entry in by_people}) == 1 and all(entry in originals for entry in by_people):
            return by_people  # a data set may repeat a photo
        first, second = sorted(by_people, key=lambda entry: entry.source)[:: len(by_people) - 1]
        raise UserError(
            f"{first.record.name} has two labels that people made: {mask_name(first.record)} and "
            f"{mask_name(second.record)}. Remove one of them, or give a single label file as the data."
        )
    chosen = (by_people or guesses or originals)[:1]
    scored = [entry.split for entry in originals if split_role(entry.split) in SCORED_ROLES]
    return [entry._replace(split=scored[0]) for entry in chosen] if scored else chosen
