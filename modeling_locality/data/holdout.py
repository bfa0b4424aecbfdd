"""Holding a share of the training images out, the same for every run on the same data."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from hashlib import blake2b

import numpy as np

from ..core.errors import UserError
from ..core.progress import progress
from .decoding.masks import count_values, record_mask
from .records import Record, clean_name

_FEWEST_TO_SPARE_ONE = 3  # images of a class


def _mask_classes(record: Record) -> list[int]:
    try:
        return list(count_values(record_mask(record, by_color=True)[0]))
    except UserError:  # the survey reports it
        return []


def _strata(records: Sequence[Record], has_masks: bool) -> list[Hashable]:
    """Return each image's class, or its mask's rarest."""
    if not has_masks:
        return [record.label for record in records]
    present = [_mask_classes(record) for record in progress(records, "Choosing the holdout")]
    images_with = Counter(value for values in present for value in values)
    return [min(values, key=lambda value: (images_with[value], value), default=None) for values in present]


def _ranked(records: Sequence[Record]) -> list[int]:
    """Order by a hash of the names, so that adding files moves few others. A zip's own top folder does not count."""
    paths = [clean_name(record.name).split("/") for record in records]
    shared = 0
    while all(len(path) > shared + 1 and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    names = ["/".join(path[shared:]) for path in paths]
    return sorted(range(len(names)), key=lambda index: blake2b(names[index].encode()).digest())


def stratified_holdout(records: Sequence[Record], fraction: float, has_masks: bool) -> list[int]:
    """Return the indices to hold out: each class's share, and at least one of every class that can spare it."""
    strata, members = _strata(records, has_masks), defaultdict(list)
    for index in _ranked(records):
        members[strata[index]].append(index)
    groups = list(members.values())
    quotas = [max(math.floor(fraction * len(group)), int(len(group) >= _FEWEST_TO_SPARE_ONE)) for group in groups]
    missing = max(1, round(fraction * len(records))) - sum(quotas)
    can_spare = [place for place, group in enumerate(groups) if quotas[place] + 1 < len(group)]
    most_owed = sorted(can_spare or range(len(groups)), key=lambda place: quotas[place] - fraction * len(groups[place]))
    for place in most_owed[: max(missing, 0)]:
        quotas[place] += 1
    return [index for group, quota in zip(groups, quotas, strict=True) for index in group[:quota]][: len(records) - 1]


def unstratified_holdout(records: Sequence[Record], fraction: float) -> list[int]:
    """Return the indices that data version 1 holds out."""
    if isinstance(records, list):
        order = np.argsort([blake2b(ascii(record.name).encode()).digest() for record in records])
    else:
        order = np.random.RandomState(0).permutation(len(records))
    return order[: min(max(1, round(fraction * len(records))), len(records) - 1)].tolist()
