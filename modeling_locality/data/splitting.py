"""Chooses the records to train on and the records to score. No choice depends on a run's seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import cast

import numpy as np
from torch.utils.data import ConcatDataset

from ..core.errors import UserError, some
from ..core.progress import progress
from .decoding.masks import count_values, record_mask
from .options import DataOptions
from .records import SCORED_ROLES, LazyRecords, Record, Records, RecordStream, Source, clean_name, split_role
from .survey import Surveyor

DEFAULT_HOLDOUT = 0.1
FEW_SCORED_IMAGES = 30
SHARDS_AT_ONCE = 32  # a shuffled stream takes turns among this many shards, since each may hold a single class
_TRAIN_ON_ALL = "`locality train --holdout_fraction 0` trains on every image, and gives no score."
_SMALLEST_HELD_CLASS = 3  # a class with this many images always has one held out
ChosenSplits = tuple[dict[str, Records], str, float | None]


def select(records: Sequence[Record], indices: Sequence[int] | np.ndarray) -> LazyRecords:
    return LazyRecords(records.__getitem__, np.asarray(indices, dtype=np.int64))


def only_labelled(records: Sequence[Record]) -> LazyRecords:
    return select(records, np.flatnonzero([record.is_labelled for record in records]))


def without_guesses(records: Sequence[Record]) -> LazyRecords:
    return select(records, np.flatnonzero([not record.is_guess for record in records]))


def joined(splits: Iterable[Records]) -> LazyRecords:
    """Return the records of several splits, none of which is a stream, as one sequence."""
    records: ConcatDataset = ConcatDataset(list(splits))  # type: ignore[arg-type]
    return LazyRecords(records.__getitem__, range(len(records)))


def subset_indices(total: int, count: int | None) -> np.ndarray:
    """Return `count` of `total` indices, sorted. They are random, since folders are sorted by class, but fixed."""
    # NumPy keeps the numbers of this legacy generator the same across its releases.
    return np.sort(np.random.RandomState(0).permutation(total)[:count])


def limit(records: Records, count: int | None) -> Records:
    """Return a fixed random subset of at most `count` records, or the first records of a stream's shards."""
    if count is None:
        return records
    if isinstance(records, RecordStream):
        mixed = records.rows.shuffle(seed=0, buffer_size=1, max_buffer_input_shards=SHARDS_AT_ONCE)
        return RecordStream(mixed.take(count), records.to_record)
    return records if count >= len(records) else select(records, subset_indices(len(records), count))


def few_images_notice(scored: Records | None) -> list[str]:
    if scored is None or isinstance(scored, RecordStream) or len(scored) >= FEW_SCORED_IMAGES:
        return []
    images = "one image" if len(scored) == 1 else f"{len(scored)} images"
    return [f"The score rests on only {images}, so chance can move it far."]


def _with_role(names: Collection[str], role: str | None) -> list[str]:
    return [name for name in names if role and split_role(name) == role]


def _requested_split(names: Collection[str], wanted: str, option: str) -> str:
    matches = [name for name in names if name.lower() == wanted.lower()] or _with_role(names, split_role(wanted))
    if len(matches) != 1:
        raise UserError(f"`{option}` is {wanted!r}, but the data's splits are {some(list(names), 10)}.")
    return matches[0]


def train_split(names: Collection[str], options: DataOptions) -> str:
    if options.train_split:
        return _requested_split(names, options.train_split, "train_split")
    candidates = _with_role(names, "train") or list(names)
    if len(candidates) > 1:
        raise UserError(f"Which of {some(candidates, 10)} is for training? Name it with `--train_split`.")
    return candidates[0]


def eval_split(names: Collection[str], options: DataOptions, unlabelled: Collection[str] = ()) -> str | None:
    """Return which of the split `names` to score, or None if images must be held out of the training split."""
    if options.eval_split:
        return _requested_split(names, options.eval_split, "eval_split")
    if options.holdout_fraction is not None:
        return None
    candidates = _with_role(names, "validation") + _with_role(names, "test")
    return next((name for name in candidates if name not in unlabelled), None)


def certain_eval_split(names: list[str], options: DataOptions) -> str | None:
    """Return the split to score if the names alone decide it. A test split may turn out to have no labels."""
    name = eval_split(names, options)
    return name if options.eval_split or split_role(name) == "validation" else None


def _rarest_mask_values(records: Sequence[Record]) -> list[int | None]:
    """Return, for each record, the value of its mask that the fewest masks hold."""
    present = []
    masks_with: Counter[int] = Counter()
    for record in progress(records, "Choosing the holdout"):
        try:
            values = list(count_values(record_mask(record, by_color=True)[0]))
        except UserError:  # the survey reports this mask later
            values = []
        present.append(values)
        masks_with.update(values)
    return [min(values, key=lambda value: (masks_with[value], value), default=None) for values in present]


def _hash_order(records: Sequence[Record]) -> list[int]:
    """Return the indices ordered by a hash of the names, so that adding files moves few others into the holdout."""
    paths = [clean_name(record.name).split("/") for record in records]
    shared = 0  # folders that enclose every file are left out, so that a zip gives the same order as its folder
    while all(len(path) > shared + 1 and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    hashes = [blake2b("/".join(path[shared:]).encode()).digest() for path in paths]
    return sorted(range(len(records)), key=hashes.__getitem__)


def _stratified_holdout(records: Sequence[Record], fraction: float, has_masks: bool) -> list[int]:
    """Return the indices to hold out: `fraction` of each class. A mask counts as its rarest class."""
    classes = _rarest_mask_values(records) if has_masks else [record.label for record in records]
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index in _hash_order(records):
        members[classes[index]].append(index)
    quotas = {}
    for key, group in members.items():
        quotas[key] = max(math.floor(fraction * len(group)), int(len(group) >= _SMALLEST_HELD_CLASS))

    # Rounding down leaves the holdout short. The classes that lost the most to rounding each give one more image.
    missing = max(1, round(fraction * len(records))) - sum(quotas.values())
    donors = [key for key in members if quotas[key] + 1 < len(members[key])] or list(members)
    donors.sort(key=lambda key: quotas[key] - fraction * len(members[key]))
    for key in donors[: max(missing, 0)]:
        quotas[key] += 1
    held = [index for key, group in members.items() for index in group[: quotas[key]]]
    return held[: len(records) - 1]


def _hold_out(records: Records, fraction: float, source: Source, options: DataOptions) -> dict[str, Records]:
    if isinstance(records, RecordStream):
        advice = "Name a split with `--eval_split`, or do not stream."
        raise UserError(f"Nothing can be held out of a stream. {advice} {_TRAIN_ON_ALL}")
    by_people = _by_people(records, source)
    if len(by_people) < 2:
        raise UserError(f"The data has one image or none that a person labelled, too few to score. {_TRAIN_ON_ALL}")
    candidates = select(records, by_people)
    held = _stratified_holdout(candidates, fraction, source.has_masks)
    if options.seen.trained:
        held = _swap_trained(held, candidates, options)
    return _divide(records, by_people[held].tolist())


def _swap_trained(held: list[int], records: Sequence[Record], options: DataOptions) -> list[int]:
    """Return the holdout with other photos in place of those that the model has already trained on."""
    trained = Surveyor(options, "photo")(records, "the holdout").indices_among(options.seen.trained)
    unseen = [index for index in dict.fromkeys(held + _hash_order(records)) if index not in trained]
    if not unseen:
        raise UserError(f"The model has already trained on all these photos, so none can be held out. {_TRAIN_ON_ALL}")
    return unseen[: len(held)]


def _by_people(records: Sequence[Record], source: Source) -> np.ndarray:
    """Return the indices of the records whose labels are not guesses. A table has none, and is slow to go through."""
    return (
        np.flatnonzero([not record.is_guess for record in records]) if source.num_guesses else np.arange(len(records))
    )


def _divide(records: Sequence[Record], held: Sequence[int]) -> dict[str, Records]:
    return {
        "train": select(records, np.setdiff1d(np.arange(len(records)), held)),
        "eval": select(records, sorted(held)),
    }


def _recorded_holdout(source: Source, options: DataOptions) -> dict[str, Records] | None:
    """Divide the split that the model's run held photos out of, or return None if this is other data."""
    seen = options.seen
    asks_for_other = options.eval_split or options.holdout_fraction not in (None, seen.holdout_fraction)
    if not seen.held_out or asks_for_other or options.streaming:
        return None
    # Decoding also finds converted copies. It is not worth the time in data that has another split to score.
    decodes = options.check_data and eval_split(source.splits, options, source.unlabelled) is None
    surveyor = Surveyor(replace(options, check_data=decodes), "photo")
    for name, records in source.splits.items():
        if name in source.unlabelled or split_role(name) in SCORED_ROLES:
            continue
        labelled = only_labelled(cast(Sequence[Record], records))
        survey = surveyor(labelled, name)
        held = [index for index in survey.indices_among(seen.held_out) if not labelled[index].is_guess]
        trained = survey.indices_among(seen.trained)
        has_unseen = any(index not in trained and not labelled[index].is_guess for index in survey.photos)
        if has_unseen and trained.issuperset(held):  # one compared model has trained on all that another held out
            continue
        if held and trained:
            return _divide(labelled, held)
    return None


def choose_splits(source: Source, options: DataOptions, with_train: bool) -> ChosenSplits:
    """Return the `eval` and, `with_train`, the `train` records; a name for the former; and the share held out."""
    if recorded := _recorded_holdout(source, options):
        return _limited(recorded, options, with_train), options.seen.holdout_name, options.seen.holdout_fraction
    scored = eval_split(source.splits, options, source.unlabelled)
    if scored is None and not with_train and not options.holdout_fraction:
        scored = train_split(source.splits, options)
        source.notices.append("The data has no validation or test split, so all of it is scored.")
    trained = None
    if with_train or scored is None:
        trained = train_split(source.splits, options)
    unlabelled = {trained, scored} & source.unlabelled
    if unlabelled:
        raise UserError(f"The split {unlabelled.pop()!r} has no labels. Choose another with `--eval_split`.")
    others = [name for name in source.splits if name not in (trained, scored, *source.unlabelled)]
    unused = [name for name in others if split_role(name) != "test"]
    if with_train and unused and not options.eval_split and options.holdout_fraction != 0:
        source.notices.append(f"These splits are neither trained on nor scored: {some(unused)}.")

    has_only_guesses = source.num_guesses and trained and len(without_guesses(joined([source.splits[trained]]))) < 2
    if has_only_guesses and scored is None and options.holdout_fraction is None:
        source.notices.append("People have labelled fewer than two photos, so none is held out, and there is no score.")
        options = replace(options, holdout_fraction=0)
    if options.holdout_fraction == 0 and trained:
        if others:
            source.notices.append(f"With `--holdout_fraction 0`, these splits stay unused: {some(others)}.")
        return {"train": limit(source.splits[trained], options.max_train_samples)}, "no images", 0

    fraction = None
    splits = {key: source.splits[name] for key, name in (("train", trained), ("eval", scored)) if name}
    if scored is None or (scored == trained and not options.eval_split):
        fraction = options.holdout_fraction or DEFAULT_HOLDOUT
        splits = _hold_out(splits["train"], fraction, source, options)
        scored = f"{fraction:.0%} of {trained}, held out by class"
        if not options.holdout_fraction:
            source.notices.append(f"The data has no labelled validation or test split, so {scored}, is scored.")
        if with_train and few_images_notice(splits["eval"]):
            source.notices.append(f"There are few images to hold out. {_TRAIN_ON_ALL}")
    if source.num_guesses:
        splits["eval"] = without_guesses(joined([splits["eval"]]))
        if not splits["eval"]:
            raise UserError(
                f"The labels of {scored} are all guesses of `predict`, which are never scored. Correct some."
            )
    return _limited(splits, options, with_train), scored, fraction


def _limited(splits: dict[str, Records], options: DataOptions, with_train: bool) -> dict[str, Records]:
    """Return the splits without `train`, or with no more than `max_train_samples` in it."""
    train = {"train": limit(splits["train"], options.max_train_samples)} if with_train else {}
    return train | {"eval": splits["eval"]}
