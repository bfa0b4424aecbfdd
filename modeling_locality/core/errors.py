"""The errors that the command line prints as one message, without a traceback."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from huggingface_hub.errors import StrictDataclassError


class UserError(ValueError):
    """A mistake in what the user gave. The message names the cause and the fix. The exit status is 2."""


class NewerFormat(UserError):
    """A stored file that this release is too old to read."""

    def __init__(self, path: object) -> None:
        super().__init__(f"{path} was written by a newer release. Upgrade modeling-locality to read it.")


class RunError(RuntimeError):
    """A failure that is nobody's mistake, such as a full disk or a diverged loss. The exit status is 1."""


class Interrupted(KeyboardInterrupt):
    """Training saved a checkpoint and stopped on a signal. The exit status is 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Paused(Exception):
    """Training saved a checkpoint and stopped because its deadline passed. This is not a failure."""


@contextmanager
def blaming_input(context: str, kind: type[Exception], *more_kinds: type[Exception]) -> Iterator[None]:
    """Turn the given exceptions, with which another library rejects the user's input, into a `UserError`.

    Catch the narrowest types, and wrap only that library's call, so that our own bugs keep their traceback.
    """
    try:
        yield
    except UserError:
        raise
    except (kind, *more_kinds) as error:
        cause = error.__cause__ if isinstance(error, StrictDataclassError) and error.__cause__ else error
        raise UserError(f"{context}: {' '.join(str(cause).split())}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with the choice closest to `word`, or an empty string if none is close."""
    nearest = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first few items for a message, and say how many more there are."""
    shown = separator.join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
