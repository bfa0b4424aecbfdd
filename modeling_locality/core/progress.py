"""Going through rows in batches, with a progress bar."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def progress(rows: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return tqdm(rows, description, total, unit="image", leave=False, delay=1, disable=None)
