"""Reads recipe keys, flags and keyword options as values of their declared types, which pydantic checks.

The declared type decides how text is read. YAML's own guesses (`no` as False, `1e-3` as text, `007` as 7) are not used.
"""

import dataclasses
import enum
import numbers
import os
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import torch
import yaml
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    InstanceOf,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from ..models import as_pair
from .errors import UserError, blaming_input, suggest

# Field metadata for an option that the code sets itself, and that is therefore neither a recipe key nor a flag.
NOT_A_RECIPE_KEY = {"recipe_key": False}

_NULLS = ("", "~", "null", "none")
_RULES = ConfigDict(allow_inf_nan=False, use_enum_values=True, arbitrary_types_allowed=True)
_EXPECTED = {"int": "a whole number", "float": "a number", "finite": "a number", "bool": "true or false"}
_EXPECTED |= {"string": "text", "dict": "a mapping", "list": "a list", "sequence": "a list"}


def _low_and_high(pair: Sequence[float]) -> Sequence[float]:
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError("a low and a high value")
    return pair


Share = Annotated[float, Field(ge=0, le=1)]
Size = PositiveInt | Annotated[Sequence[PositiveInt], Field(min_length=2, max_length=2)]  # a side, or (height, width)
AreaRange = Annotated[Sequence[Annotated[PositiveFloat, Field(le=1)]], AfterValidator(_low_and_high)]
ScaleRange = Annotated[Sequence[Annotated[PositiveFloat, Field(le=16)]], AfterValidator(_low_and_high)]


class Key(NamedTuple):
    """One option that users can set. Its `owner` is the class that declares it, or "command" for a command's own."""

    owner: type | str
    annotation: object
    default: object


def keys_of(owner: type) -> dict[str, Key]:
    """Return the fields of a dataclass that users can set."""
    keys = {}
    for field in dataclasses.fields(owner):
        if field.init and not field.name.startswith("_") and field.metadata != NOT_A_RECIPE_KEY:
            default = None if field.default is dataclasses.MISSING else field.default
            keys[field.name] = Key(owner, field.type, default)
    return keys


class Options:
    """The base of a dataclass whose fields are checked against their annotations, however it is built."""

    def __post_init__(self) -> None:
        for name, key in keys_of(type(self)).items():
            value = getattr(self, name)
            if value is not key.default and key.annotation is not str:
                object.__setattr__(self, name, coerce(name, value, key.annotation, null_words=()))


def parse_options(options: Mapping[str, object], *owners: type, omit: Collection[str] = ()) -> tuple[Any, ...]:
    """Return one instance of each dataclass in `owners`, filled from the keyword `options`.

    An option is refused if no dataclass declares it, or if `omit` names it.
    """
    keys: dict[str, Key] = {}
    for owner in owners:
        keys |= {name: key for name, key in keys_of(owner).items() if name not in omit}
    values: dict[object, dict[str, object]] = {owner: {} for owner in owners}
    for name, value in options.items():
        if name not in keys:
            raise UserError(f"Unknown option `{name}`.{suggest(name, keys)}")
        values[keys[name].owner][name] = coerce(name, value, keys[name].annotation)
    return tuple(owner(**values[owner]) for owner in owners)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    coerce(name, value, Literal[tuple(choices)])


def checked_size(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    """Return a size, given as one number or two, as (height, width)."""
    return as_pair(coerce(name, size, Size))


def coerce(name: str, value: object, annotation: Any, null_words: Collection[str] = _NULLS) -> Any:
    """Return `value` as the type `annotation`, or raise a `UserError` that names the option."""
    kinds = list(get_args(annotation)) if get_origin(annotation) in (Union, UnionType) else [annotation]
    # A subclass of `str`, such as `Quoted`, always stands for text and never for null.
    word = value.strip().lower() if type(value) is str else None
    if NoneType in kinds and (value is None or word in null_words):
        return None
    if any(isinstance(kind, enum.EnumMeta) for kind in kinds):  # with `SomeEnum | str`, a typo would pass as text
        kinds = [kind for kind in kinds if kind is not str]
    kinds.sort(key=lambda kind: (kind is str, kind is not int, kind is not float))  # `32` is a number before text

    expected = []
    for kind in kinds:
        with blaming_input(f"`{name}` is not valid YAML", yaml.YAMLError, RecursionError):
            written = None if word == "" and null_words else _as_written_for(kind, value)
        try:
            if kind is not NoneType:
                return _adapter(kind).validate_python(written)
        except ValidationError as error:
            expected.append(_expectation(error))
    raise UserError(f"`{name}` must be {' or '.join(dict.fromkeys(expected))}; got {reprlib.repr(value)}.")


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(InstanceOf[kind]) if dataclasses.is_dataclass(kind) else TypeAdapter(kind, config=_RULES)


def _as_written_for(kind: Any, value: object) -> object:
    """Return a value in the form from which pydantic reads a `kind`: text, a list of texts, or a mapping."""
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    container = get_origin(kind) or kind
    value = _as_text(value)
    if container in (list, Sequence, dict) and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = yaml.load(value, yaml.BaseLoader)
    if container is dict:
        return _guess_types(value) if isinstance(value, dict) else value
    if not isinstance(value, str):
        return value
    if container in (list, Sequence) and get_args(kind) in ((), (str,)):  # names may hold spaces
        return [part.strip() for part in value.split(",")]
    if container in (list, Sequence):
        return re.split(r"[,\s]+", value.strip("() "))
    if isinstance(kind, enum.EnumMeta):
        return "no" if value.lower() == "false" else value.lower()
    if kind is int and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value):  # such as 2e3
        return float(value)
    return value


def _as_text(value: object) -> object:
    """Write a Python caller's value as a recipe would hold it, so that True is no number and a path is text."""
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return str(value) if isinstance(value, numbers.Real | os.PathLike | torch.device) else value


def _guess_types(value: object) -> object:
    """Read the contents of a free-form mapping, such as `lr_scheduler_kwargs`, which declares no types."""
    if isinstance(value, dict):
        return {str(key): _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess_types(item) for item in value]
    if type(value) is not str:
        return str(value) if isinstance(value, str) else value  # quoted text stays text
    with suppress(ValueError):
        return int(value)
    with suppress(ValidationError):
        return _adapter(float).validate_python(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)


def _expectation(error: ValidationError) -> str:
    """Say what pydantic expected, in words that follow "must be"."""
    problem = error.errors()[0]
    kind = problem["type"].partition("_")[0]
    if kind in ("literal", "enum"):
        expected = "one of " + problem["ctx"]["expected"].replace("' or '", ", ").replace("'", "")
    elif kind == "too":
        expected = "a height and a width"
    else:
        expected = _EXPECTED.get(kind) or re.sub("^(Input should be|Value error,) ", "", problem["msg"])
    return f"a list in which each item is {expected}" if problem["loc"] else expected
