"""Checks the values of options, and raises a `UserError` that names the option."""

import math
from collections.abc import Collection, Sequence

from ..models import as_pair
from .errors import UserError

# Field metadata for an option that the code sets itself, and that is therefore neither a recipe key nor a flag.
NOT_A_RECIPE_KEY = {"recipe_key": False}


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"`{name}` must be one of {', '.join(choices)}; got {value!r}.")


def checked_size(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    """Return a size, given as one number or two, as (height, width)."""
    if (not isinstance(size, int) and len(size) != 2) or min(as_pair(size)) < 1:
        raise UserError(f"`{name}` must be a positive number or (height, width); got {size}.")
    return as_pair(size)


def require_between(options: object, low: float, high: float, *names: str) -> None:
    """Require each of the named attributes of `options` to be None, or between `low` and `high` inclusive."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not low <= value <= high:
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"`{name}` must be {limits}; got {value}.")


def require_range(name: str, pair: Sequence[float] | None, most: float) -> None:
    if pair is not None and (len(pair) != 2 or not 0 < pair[0] <= pair[1] <= most):
        raise UserError(f"`{name}` must be (low, high) with 0 < low <= high <= {most}; got {pair}.")
