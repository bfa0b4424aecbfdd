"""Finds the photos of `unlabeled_data`, and tells them from those that are labelled or scored."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.errors import UserError, some
from ..core.locations import resolved_name
from .options import DataOptions
from .records import SCORED_ROLES, LazyRecords, Record, Records, Source, split_role
from .sources.finding import find_source
from .splitting import joined, only_labelled, select, without_guesses
from .survey import Surveyor

MAX_UNLABELED = 500  # checking more would use up a short run's time, in which the model labels only a few hundred


def mask_files(records: Iterable[Record]) -> set[Path]:
    """Return the files of the records' masks. Where only a few photos have masks, those pass for photos too."""
    return {Path(record.mask).resolve() for record in records if isinstance(record.mask, str)}


def _photo_hashes(splits: Iterable[Records], surveyor: Surveyor) -> frozenset[str]:
    return surveyor(joined(splits), "labelled photos").photo_hashes()


def list_unlabeled(location: str, options: DataOptions, notices: list[str]) -> tuple[Sequence[Record], DataOptions]:
    """Return the photos at a `location`, and the options under which the labelled data may lack their masks."""
    if options.streaming:
        raise UserError("`unlabeled_data` cannot be used with `streaming`. Leave out one of them.")
    reading = options if resolved_name(location) == resolved_name(options.data) else DataOptions(data=location)
    source = find_source(reading, "photos")
    if reading is not options:  # in the labelled data itself, its masks are no news
        notices += source.notices
    photos = joined(source.splits.values())
    return photos, replace(options, unlabeled_photos=frozenset(record.photo_key for record in photos))


def usable_unlabeled(
    photos: Sequence[Record], source: Source, trained: Records, scored: Records, surveyor: Surveyor
) -> tuple[LazyRecords, list[str]]:
    """Return the `photos` that are neither trained on nor scored, shuffled, and their hashes. The source gets notices.

    The labelled validation and test splits count as scored, since `evaluate` may score any of them later.
    """
    labelled = {name: records for name, records in source.splits.items() if name not in source.unlabelled}
    held_out = [records for name, records in labelled.items() if split_role(name) in SCORED_ROLES]
    masks = mask_files(joined(labelled.values()))
    # An order that depends only on the names lets the next round find the same photos in the disk cache.
    order = []
    for index, record in enumerate(photos):
        if not (isinstance(record.image, str) and Path(record.image).resolve() in masks):
            order.append((zlib.crc32(ascii(record.name).encode()), index))
    limit = MAX_UNLABELED + len(joined(labelled.values()))  # the labelled photos may be among them
    if len(order) > limit:
        source.notices.append(f"Of the {len(order)} photos of `unlabeled_data`, a fixed sample of {limit} is read.")
    photos = select(photos, np.array([index for _, index in sorted(order)[:limit]], dtype=int))

    surveyor = replace(surveyor, options=replace(surveyor.options, check_data=True), target="photo")
    survey = surveyor(photos, "unlabelled photos")
    if survey.faults:
        listed = some(list(survey.faults.values()), 10, "\n  ")
        if not surveyor.options.skip_bad_files:
            raise UserError(f"Some unlabelled photos cannot be used. Fix them, or give `--skip_bad_files`:\n  {listed}")
        source.notices.append(f"Skipped {len(survey.faults)} unlabelled photos:\n  {listed}")
    index_of = {photo.pixels: index for index, photo in survey.photos.items()}
    for key in _photo_hashes([trained], surveyor):
        index_of.pop(key, None)
    scored_keys = _photo_hashes([scored, *held_out], surveyor) & index_of.keys()
    leaked = sorted(survey.photos[index_of.pop(key)].name for key in scored_keys)
    if leaked:
        source.notices.append(f"{len(leaked)} photos of `unlabeled_data` are scored, and left out: {some(leaked, 3)}.")
    if not index_of and not source.num_guesses:  # after a round of `predict`, every photo may have a guess
        raise UserError("Every photo in `unlabeled_data` is already trained on or scored. Add others, or leave it out.")
    kept = sorted(index_of.values())
    return select(photos, kept), sorted(survey.photos[index].file for index in kept)


def labelled_records(options: DataOptions) -> LazyRecords:
    """Return the photos in `options.data` that a person has labelled. The folder may hold others too."""
    _, options = list_unlabeled(options.data, options, notices=[])
    source = find_source(options)
    records = joined(records for each in (source, *source.others) for records in each.splits.values())
    return without_guesses(only_labelled(records))
