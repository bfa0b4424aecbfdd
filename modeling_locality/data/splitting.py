"""Choosing the records to train on and the records to score."""

from collections.abc import Sequence

import numpy as np

from ..core.errors import UserError, some
from .holdout import stratified_holdout, unstratified_holdout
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


def eval_split(source: Source, options: DataOptions) -> str | None:
    """None when the data has no split to score besides the training one."""
    if options.eval_split:
        return _named(source, options.eval_split, "eval_split")
    if options.holdout_fraction:
        return None
    candidates = (name for role in ("validation", "test") for name in _with_role(source, role))
    return next((name for name in candidates if name not in source.unlabelled), None)


def _of_names(names: list[str]) -> Source:
    return Source(layout="", splits={name: [] for name in names})


def photo_split(names: list[str], options: DataOptions, part: str) -> str:
    """Return the split for `part`, where labels are not needed."""
    source = _of_names(names)
    return (None if part == "train" else eval_split(source, options)) or train_split(source, options)


def scored_split(names: list[str], options: DataOptions) -> str | None:
    """Return the split to score, if the names settle it. A test split may turn out to have no labels."""
    name = eval_split(_of_names(names), options)
    return name if name and (options.eval_split or split_role(name) == "validation") else None


def hold_out(records: Records, fraction: float, has_masks: bool, data_version: int) -> tuple[Records, Records]:
    """Return the rest, and the held-out share."""
    if isinstance(records, RecordStream):
        raise UserError("Nothing can be held out of a stream. Name a split with `--eval_split`, or do not stream.")
    if len(records) < 2:
        raise UserError("The data has one image, too few to both train and score.")
    is_held = np.zeros(len(records), dtype=bool)
    if data_version == 1:
        is_held[unstratified_holdout(records, fraction)] = True
    else:
        is_held[stratified_holdout(records, fraction, has_masks)] = True
    return select(records, np.flatnonzero(~is_held)), select(records, np.flatnonzero(is_held))


def choose_splits(
    source: Source, options: DataOptions, with_train: bool
) -> tuple[dict[str, Records], str, float | None]:
    """The records by key, a name for what is scored, and the share that was held out for it."""
    fraction = None
    scored = eval_split(source, options)
    if scored is None and not with_train and not options.holdout_fraction:
        scored = train_split(source, options)
        source.notices.append("The data has no validation or test split, so all of it is scored.")
    trained = train_split(source, options) if with_train or scored is None else None
    unlabelled = {trained, scored} & source.unlabelled
    if unlabelled:
        raise UserError(f"The split {unlabelled.pop()!r} has no labels. Choose another with `--eval_split`.")
    unused = [name for name in source.splits if name not in (trained, scored, *source.unlabelled)]
    unused = [name for name in unused if split_role(name) != "test"]
    if with_train and unused and not options.eval_split and not options.holdout_fraction:
        source.notices.append(f"These splits are neither trained on nor scored: {some(unused)}.")
    splits = {key: source.splits[name] for key, name in (("train", trained), ("eval", scored)) if name}
    if scored is None or (scored == trained and not options.eval_split):
        fraction = options.holdout_fraction or DEFAULT_HOLDOUT
        splits["train"], splits["eval"] = hold_out(splits["train"], fraction, source.has_masks, options.data_version)
        scored = f"{fraction:.0%} of {trained}, held out" + (" by class" if options.data_version > 1 else "")
        if not options.holdout_fraction:
            source.notices.append(f"The data has no labelled validation or test split, so {scored}, is scored.")
    limits = {"train": options.max_train_samples, "eval": options.max_eval_samples}
    return {key: limit(splits[key], limits[key]) for key in splits if with_train or key == "eval"}, scored, fraction
