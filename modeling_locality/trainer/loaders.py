"""Data loaders whose batches depend only on the seed, the epoch and the rank, so that a run can resume exactly."""

import itertools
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
    """This rank's part of each global batch, as (index, sample seed) pairs."""

    def __init__(self, count: int, args: TrainingArguments, seed: int) -> None:
        self.count, self.seed, self.epoch, self.skip = count, seed, 0, 0
        self.rank, self.world = args.process_index, args.world_size
        self.total = args.train_batch_size * self.world
        self.drop_last = args.dataloader_drop_last and count >= self.total
        self.shuffle = args.train_sampling_strategy != "sequential"

    def __len__(self) -> int:
        return self.count // self.total if self.drop_last else -(-self.count // self.total)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        first, self.skip = self.skip, 0
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(self.count) if self.shuffle else np.arange(self.count)
        for step in range(first, len(self)):
            batch = order[step * self.total : (step + 1) * self.total]
            # The last batch is shared unevenly, which the loss weights for. Only an empty share gets a repeat.
            indices = np.array_split(np.resize(batch, max(len(batch), self.world)), self.world)[self.rank]
            yield list(zip(indices.tolist(), sample_seeds((self.seed, self.epoch), indices), strict=True))


class _SeededRows(Dataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
        indices = [index for index, _ in keys]
        rows = (
            self.rows.__getitems__(indices) if hasattr(self.rows, "__getitems__") else [self.rows[i] for i in indices]
        )
        return [{**row, "sample_seed": seed} for row, (_, seed) in zip(rows, keys, strict=True)]


class _EndlessStream(IterableDataset):
    """This rank's share, reshuffled each pass. Shares differ in length, so one that ended would stall the others."""

    def __init__(self, stream: IterableDataset, args: TrainingArguments, seed: int) -> None:
        self.stream, self.args, self.seed = stream, args, seed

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
    """Ctrl-C and schedulers signal every process, but the workers must live until the main one has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class Loader(DataLoader):
    """It draws nothing from torch's global generator. Call `close` when done, as its workers ignore SIGTERM."""

    whole_dataset: Dataset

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
    def __init__(self, dataset: Any, collate: Callable, args: TrainingArguments) -> None:
        seed = args.seed if args.data_seed is None else args.data_seed
        self._context = (seed, args.process_index)
        self._skip = 0
        self._batches = None if is_shareable_stream(dataset) else _SeededBatches(len(dataset), args, seed)
        if self._batches is None:
            super().__init__(_EndlessStream(dataset, args, seed), collate, args, batch_size=args.train_batch_size)
        else:
            persistent = args.dataloader_persistent_workers and args.dataloader_num_workers > 0
            super().__init__(
                _SeededRows(dataset), collate, args, batch_sampler=self._batches, persistent_workers=persistent
            )

    def set_epoch(self, epoch: int) -> None:
        self.generator.manual_seed(sample_seeds(self._context, [epoch])[0])
        if self._batches is not None:
            self._batches.epoch = epoch

    def skip(self, num_batches: int) -> None:
        """Start the next pass this far in. A stream has to be read up to there."""
        if self._batches is None:
            self._skip = num_batches
        else:
            self._batches.skip = num_batches

    def __iter__(self) -> Any:
        skip, self._skip = self._skip, 0
        return itertools.islice(super().__iter__(), skip, None)


class _ShrunkRows(Dataset):
    def __init__(self, rows: Any, collator: TaskCollator) -> None:
        self.rows, self.collator = rows, collator

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.collator.shrunk(self.rows[index])


class _ShrunkStream(IterableDataset):
    def __init__(self, rows: IterableDataset, collator: TaskCollator) -> None:
        self.rows, self.collator = rows, collator

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return map(self.collator.shrunk, self.rows)


def evaluation_loader(dataset: Any, collator: TaskCollator, args: TrainingArguments) -> Loader:
    """This rank's share, with no padding: every row is scored exactly once."""
    batch_size, collate = 1 if collator.scores_one_by_one else args.eval_batch_size, collator.scoring_batch
    if is_shareable_stream(dataset):
        loader = Loader(_ShrunkStream(_share(dataset, args), collator), collate, args, batch_size=batch_size)
    else:
        indices = range(len(dataset))
        batches = [list(indices[start : start + batch_size]) for start in indices[::batch_size]]
        share = batches[args.process_index :: args.world_size]
        loader = Loader(_ShrunkRows(dataset, collator), collate, args, batch_sampler=share)
    loader.whole_dataset = dataset
    return loader
