"""Going through rows in batches, with a progress bar."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def progress(rows: Any, description: str) -> Any:
    total = len(rows) if isinstance(rows, Sized) else None
    return tqdm(rows, description, total, unit="image", leave=False, disable=None)
