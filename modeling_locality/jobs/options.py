"""Handing a function's keyword options to the dataclasses that own them."""

from collections.abc import Collection, Mapping

from ..core.errors import UserError, suggest
from ..core.parsing import coerce, keys_of
from ..core.storage import Json

NOT_FOR_PREDICTING = ("data", "train_split", "holdout_fraction", "label_column", "class_names", "max_train_samples")


def require_known(options: Mapping[str, object], *owners: type, omit: Collection[str] = ()) -> None:
    known = [name for owner in owners for name in keys_of(owner) if name not in omit]
    for name in options:
        if name not in known:
            raise UserError(f"Unknown option `{name}`.{suggest(name, known)}")


def values_of(owner: type, options: Mapping[str, object]) -> Json:
    """Return the options that are fields of `owner`, each read as its field's type."""
    keys = keys_of(owner)
    return {name: coerce(name, value, keys[name].annotation) for name, value in options.items() if name in keys}
