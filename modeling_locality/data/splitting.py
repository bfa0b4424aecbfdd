"""Choosing the records to train on and the records to score."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from ..errors import UserError, some
from .options import DataOptions
from .records import LazyRecords, Records, RecordStream, Source, split_role

DEFAULT_HOLDOUT = 0.1


def select(records: Records, indices: Sequence[int] | np.ndarray) -> Records:
    assert not isinstance(records, RecordStream)
    return LazyRecords(records.__getitem__, np.asarray(indices, dtype=np.int64))  # type: ignore[arg-type]


def _shuffled(count: int) -> np.ndarray:
    """The same order whatever the run's seed, so that all runs and later scoring agree on the subsets."""
    # NumPy keeps the stream of this legacy generator fixed across its releases.
    return np.random.RandomState(0).permutation(count)


def subset_indices(total: int, count: int | None) -> np.ndarray:
    """A fixed random subset in the original order, since folders are sorted by class."""
    return np.sort(_shuffled(total)[:count])


def limit(records: Records, count: int | None) -> Records:
    """A fixed random subset. A stream gives its first records."""
    if count is None:
        return records
    if isinstance(records, RecordStream):
        return RecordStream(records.rows.take(count), records.to_record)
    return records if count >= len(records) else select(records, subset_indices(len(records), count))


def _with_role(source: Source, role: str | None) -> list[str]:
    return [name for name in source.splits if role and split_role(name) == role]


def _named(source: Source, wanted: str, key: str) -> str:
    alike = [name for name in source.splits if name.lower() == wanted.lower()] or _with_role(source, split_role(wanted))
    if len(alike) != 1:
        raise UserError(f"`{key}` is {wanted!r}, but the data's splits are {some(list(source.splits), 10)}.")
    return alike[0]


def train_split(source: Source, options: DataOptions) -> str:
    if options.train_split:
        return _named(source, options.train_split, "train_split")
    candidates = _with_role(source, "train") or list(source.splits)
    if len(candidates) > 1:
        raise UserError(f"Which of {some(candidates, 10)} is for training? Name it with `--train_split`.")
    return candidates[0]


def eval_split(source: Source, options: DataOptions, needs_labels: bool = True) -> str | None:
    """None when the data has no split to score besides the training one."""
    if options.eval_split:
        return _named(source, options.eval_split, "eval_split")
    if options.holdout_fraction:
        return None
    unusable = source.unlabelled if needs_labels else set()
    usable = [name for role in ("validation", "test") for name in _with_role(source, role) if name not in unusable]
    return next(iter(usable), None)


def hold_out(records: Records, fraction: float) -> tuple[Records, Records]:
    """(the rest, the held-out share)."""
    if isinstance(records, RecordStream):
        raise UserError("Nothing can be held out of a stream. Name a split with `--eval_split`, or do not stream.")
    if len(records) < 2:
        raise UserError("The data has one image, too few to both train and score.")
    # Files are ranked by a hash of their names, so that adding or removing some leaves the others on their side.
    hashes = (
        [blake2b(ascii(record.name).encode()).digest() for record in records] if isinstance(records, list) else None
    )
    order = _shuffled(len(records)) if hashes is None else np.argsort(hashes)
    count = min(max(1, round(fraction * len(records))), len(records) - 1)
    return select(records, np.sort(order[count:])), select(records, np.sort(order[:count]))
