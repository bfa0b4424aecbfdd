"""Parses recipe keys, flags and keyword options into values of their declared types.

The declared type decides how text is read. YAML's own guesses (`no` as False, `1e-3` as text, `007` as 7) are not used.
"""

import dataclasses
import enum
import math
import numbers
import os
import re
import reprlib
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, overload

import torch
import yaml

from .errors import UserError, suggest
from .validation import NOT_A_RECIPE_KEY

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
Keywords = Mapping[str, object]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NULLS = ("", "~", "null", "none")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_SEQUENCES = (list, tuple, Sequence)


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


@overload
def parse_options(options: Keywords, a: type[A], /, *, omit: Collection[str] = ()) -> tuple[A]: ...
@overload
def parse_options(options: Keywords, a: type[A], b: type[B], /, *, omit: Collection[str] = ()) -> tuple[A, B]: ...
@overload
def parse_options(options: Keywords, a: type[A], b: type[B], c: type[C], /) -> tuple[A, B, C]: ...
def parse_options(options: Keywords, *owners: type, omit: Collection[str] = ()) -> tuple[Any, ...]:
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


def coerce(key: str, value: object, annotation: object) -> Any:
    """Return `value` as the type `annotation`, or raise a `UserError` that names `key`."""
    kinds = _alternatives(annotation)
    # A subclass of `str`, such as `Quoted`, always stands for text and never for null.
    word = value.strip().lower() if type(value) is str else None
    if types.NoneType in kinds and (value is None or word in _NULLS):
        return None
    if any(isinstance(kind, enum.EnumMeta) for kind in kinds):  # with `SomeEnum | str`, a typo would pass as text
        kinds = [kind for kind in kinds if kind is not str]
    if word != "":
        with suppress(ValueError):
            return _convert_to_any_of(value, kinds)
    expected = " or ".join(dict.fromkeys(map(_describe, kinds)))
    raise UserError(f"`{key}` must be {expected}; got {reprlib.repr(value)}.")


def _alternatives(annotation: object) -> list[object]:
    """Return the members of a union, narrowest first, so that `32` is a number before it is a list or text."""
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return [annotation]
    return sorted(typing.get_args(annotation), key=lambda kind: (kind is str, kind is not int, kind is not float))


def _convert_to_any_of(value: object, kinds: list[object]) -> object:
    for kind in kinds:
        with suppress(ValueError, KeyError, yaml.YAMLError, RecursionError):
            return _convert(value, kind)
    raise ValueError(value)


def _convert(value: object, kind: object) -> object:
    origin = typing.get_origin(kind) or kind
    if origin in (*_SEQUENCES, dict) and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = yaml.load(value, yaml.BaseLoader)
    if origin in _SEQUENCES:
        return _convert_list(value, item_kind=next(iter(typing.get_args(kind)), str))
    if origin is dict and isinstance(value, dict):
        return _guess_types(value)
    if isinstance(value, enum.Enum):
        value = value.value
    if not isinstance(value, str | numbers.Real | os.PathLike | torch.device):
        raise ValueError(value)
    text = str(value)
    if kind is str:
        return text
    if kind is bool:
        return _BOOLEANS[text.strip().lower()]
    if kind is float:
        return _parse_float(text)
    if kind is int:
        with suppress(ValueError):
            return int(text)
        if _parse_float(text).is_integer():  # such as 2e3
            return int(float(text))
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return kind("no" if text.lower() == "false" else text.lower()).value
    raise ValueError(value)


def _parse_float(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def _convert_list(value: object, item_kind: object) -> list[object]:
    if isinstance(value, str) and item_kind is str:  # names may hold spaces, so only commas separate them
        value = [part.strip() for part in value.split(",")]
    elif isinstance(value, str):
        value = re.split(r"[,\s]+", value.strip("() "))
    if not isinstance(value, list | tuple):
        raise ValueError(value)
    return [_convert_to_any_of(item, _alternatives(item_kind)) for item in value]


def _guess_types(value: object) -> object:
    """Read the contents of a free-form mapping, such as `lr_scheduler_kwargs`, which declares no types."""
    if isinstance(value, dict):
        return {str(key): _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess_types(item) for item in value]
    if not isinstance(value, str):
        return value
    if type(value) is not str:  # it was quoted
        return str(value)
    for parse in (int, _parse_float):
        with suppress(ValueError):
            return parse(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)


def _describe(kind: Any) -> str:
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return f"one of {', '.join(member.value for member in kind)}"
    origin = typing.get_origin(kind) or kind
    return "a list" if origin in _SEQUENCES else _TYPE_NAMES.get(origin, "null")
