"""Going through rows in batches, with a progress bar."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def progress(rows: Iterable[T], description: str) -> Iterable[T]:
    total = len(rows) if isinstance(rows, Sized) else None
    return tqdm(rows, description, total, unit="image", leave=False, disable=None)
