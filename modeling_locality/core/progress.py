"""Going through rows in batches or ahead of their use, and showing progress: bars and log messages."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import transformers
from tqdm.auto import tqdm

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, while a thread produces the next one. Its error is raised in that item's turn."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(list, islice(iterator, 1))
        while current := upcoming.result():
            upcoming = reader.submit(list, islice(iterator, 1))
            yield current.pop()


def progress(rows: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return tqdm(rows, description, total, unit="image", leave=False, delay=1, disable=None)


def show_messages(prefix: str = "") -> None:
    """Print this package's log messages. Only processes that we started ourselves call this."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name may hold characters that the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{prefix}%(message)s"))
    logger = logging.getLogger("modeling_locality")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]
    # Hide the bar that transformers draws whenever it loads or saves a model. Download bars are not affected.
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
