"""Data loaders whose batches depend only on the seed, the epoch and the rank, so that a run can resume exactly."""

import itertools
import math
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from transformers import TrainingArguments

from ..data.rows import ImageStream, share_of_stream
from ..transforms.collator import TaskCollator
from ..transforms.randomness import sample_seeds
from .compat import stop_workers


def is_shareable_stream(dataset: object) -> bool:
    return isinstance(dataset, ImageStream) or hasattr(dataset, "num_shards")


def _share(stream: IterableDataset, args: TrainingArguments, seed: int | None = None) -> IterableDataset:
    if isinstance(stream, ImageStream):
        return stream.part(args.process_index, args.world_size, seed)
    return share_of_stream(stream, args.process_index, args.world_size, seed)


class _SeededBatches:
    """Yields this rank's part of each global batch, as pairs of a row's index and its `sample_seed`."""

    def __init__(self, num_rows: int, args: TrainingArguments, seed: int) -> None:
        self.num_rows = num_rows
        self.args = args
        self.seed = seed
        self.global_batch_size = args.train_batch_size * args.world_size
        self.epoch = 0
        self.first_batch = 0

    def __len__(self) -> int:
        if self.args.dataloader_drop_last:
            return max(self.num_rows // self.global_batch_size, 1)
        return math.ceil(self.num_rows / self.global_batch_size)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        order = np.arange(self.num_rows)
        if self.args.train_sampling_strategy != "sequential":
            order = np.random.default_rng([self.seed, self.epoch]).permutation(self.num_rows)
        world_size = self.args.world_size
        for number in range(self.first_batch, len(self)):
            batch = order[number * self.global_batch_size : (number + 1) * self.global_batch_size]
            # The last batch is shared unevenly, and the loss weights for that. Rows repeat only to fill an empty share.
            batch = np.resize(batch, max(len(batch), world_size))
            indices = np.array_split(batch, world_size)[self.args.process_index]
            yield list(zip(indices.tolist(), sample_seeds((self.seed, self.epoch), indices), strict=True))


class _SeededRows(Dataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
        indices = [index for index, _ in keys]
        if hasattr(self.rows, "__getitems__"):
            rows = self.rows.__getitems__(indices)
        else:
            rows = [self.rows[index] for index in indices]
        return [{**row, "sample_seed": seed} for row, (_, seed) in zip(rows, keys, strict=True)]


class _EndlessStream(IterableDataset):
    """Repeats this rank's share of a stream, reshuffled each time. A share that ended would stall the other ranks."""

    def __init__(self, stream: IterableDataset, args: TrainingArguments, seed: int) -> None:
        self.stream = stream
        self.args = args
        self.seed = seed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        for epoch in itertools.count():
            context = (self.seed, epoch, self.args.process_index, worker.id if worker else 0)
            position = -1
            for position, row in enumerate(_share(self.stream, self.args, self.seed + epoch)):
                yield {**row, "sample_seed": sample_seeds(context, [position])[0]}
            if position < 0:  # more workers than shards
                return


def _ignore_stop_signals(worker_id: int) -> None:
    """Keep a worker alive until the main process has saved. Ctrl-C and job schedulers signal every process."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class Loader(DataLoader):
    """A loader that never draws from torch's global generator. Its workers ignore SIGTERM, so always `close` it."""

    def __init__(self, dataset: Dataset, collate: Callable, args: TrainingArguments, **batching: Any) -> None:
        workers = args.dataloader_num_workers
        super().__init__(
            dataset,
            collate_fn=collate,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            multiprocessing_context=args.dataloader_multiprocessing_context if workers else None,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator().manual_seed(args.seed),
            **batching,
        )
        self._running: Iterator | None = None

    def __iter__(self) -> Any:
        self._running = super().__iter__()
        return self._running

    def close(self) -> None:
        stop_workers(self, self._running)
        self._running = None


class TrainLoader(Loader):
    """Loads training batches, and can start in the middle of an epoch."""

    def __init__(self, dataset: Any, collate: Callable, args: TrainingArguments) -> None:
        seed = args.seed if args.data_seed is None else args.data_seed
        # A callback may supply batches here. While they last, they take the place of the loader's own.
        self.ready_batches: Iterator[dict[str, Any]] = iter(())
        self._seed_context = (seed, args.process_index)
        self._num_skipped = 0
        self._batches: _SeededBatches | None = None
        if is_shareable_stream(dataset):
            super().__init__(_EndlessStream(dataset, args, seed), collate, args, batch_size=args.train_batch_size)
        else:
            self._batches = _SeededBatches(len(dataset), args, seed)
            persistent = args.dataloader_persistent_workers and args.dataloader_num_workers > 0
            rows = _SeededRows(dataset)
            super().__init__(rows, collate, args, batch_sampler=self._batches, persistent_workers=persistent)

    def set_epoch(self, epoch: int) -> None:
        self.generator.manual_seed(sample_seeds(self._seed_context, [epoch])[0])
        if self._batches is not None:
            self._batches.epoch = epoch

    def skip(self, num_batches: int) -> None:
        """Start the next pass after this many batches."""
        self._num_skipped = num_batches

    def __iter__(self) -> Any:
        position = self._num_skipped
        self._num_skipped = 0
        if self._batches is None:  # a stream has to be read up to the position
            yield from itertools.islice(super().__iter__(), position, None)
            return
        for batch in itertools.islice(self.ready_batches, len(self) - position):
            position += 1
            yield batch
        if position < len(self):  # starting the workers is slow, and with few photos an epoch is only a few steps
            self._batches.first_batch = position
            yield from super().__iter__()


class _PreparedRows(Dataset):
    def __init__(self, rows: Any, prepare: Callable) -> None:
        self.rows = rows
        self.prepare = prepare

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.prepare(self.rows[index])


class _PreparedStream(_PreparedRows, IterableDataset):
    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return map(self.prepare, self.rows)


class EvalLoader(Loader):
    """Loads this rank's share of an evaluation set. It adds no padding rows, so every row is scored exactly once.

    With `shuffle`, the rows come in a fixed random order, so that the first batches are a fair sample of the set.
    """

    def __init__(self, dataset: Any, collator: TaskCollator, args: TrainingArguments, shuffle: bool = False) -> None:
        self.whole_dataset = dataset
        batch_size = 1 if collator.scores_one_by_one else args.eval_batch_size
        if is_shareable_stream(dataset):
            stream = _PreparedStream(_share(dataset, args), collator.preprocessed)
            super().__init__(stream, collator.scoring_batch, args, batch_size=batch_size)
            return
        order = np.random.default_rng(0).permutation(len(dataset)) if shuffle else np.arange(len(dataset))
        batches = [order[start : start + batch_size].tolist() for start in range(0, len(order), batch_size)]
        share = batches[args.process_index :: args.world_size]
        rows = _PreparedRows(dataset, collator.preprocessed)
        super().__init__(rows, collator.scoring_batch, args, batch_sampler=share)
