"""Turning the text of a recipe or a flag into a value of its key's type.

YAML's own guesses (`no` as False, `1e-3` as text, `007` as 7) are never used: the type of the key decides.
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
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import yaml

from .errors import UserError
from .validation import NOT_A_RECIPE_KEY

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NULLS = ("", "~", "null", "none")
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_SEQUENCES = (list, tuple, Sequence)


class Key(NamedTuple):
    owner: type | str  # a dataclass, or "config"
    annotation: object
    default: object


def keys_of(owner: type) -> dict[str, Key]:
    return {
        field.name: Key(owner, field.type, None if field.default is dataclasses.MISSING else field.default)
        for field in dataclasses.fields(owner)
        if field.init and not field.name.startswith("_") and field.metadata != NOT_A_RECIPE_KEY
    }


def _alternatives(annotation: object) -> list[object]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = list(typing.get_args(annotation)) if is_union else [annotation]
    # Where both fit, the narrower type wins: 32 is a size before it is a list, and `{...}` a mapping before text.
    return sorted(kinds, key=lambda kind: (kind is str, kind is not int, kind is not float))


def _number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def _plain(value: object) -> object:
    """A value inside a free-form mapping, where no type is declared."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if type(value) is not str:
        return str(value) if isinstance(value, str) else value
    for parse in (int, _number):
        with suppress(ValueError):
            return parse(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)


def _convert(value: object, kind: object) -> object:
    origin = typing.get_origin(kind) or kind
    if origin in (*_SEQUENCES, dict) and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = yaml.load(value, yaml.BaseLoader)
    if origin in _SEQUENCES:
        item_kind = next(iter(typing.get_args(kind)), str)
        if isinstance(value, str):
            value = (
                [part.strip() for part in value.split(",")]
                if item_kind is str
                else re.split(r"[,\s]+", value.strip("() "))
            )
        if not isinstance(value, list | tuple):
            raise ValueError(value)
        return [_first_fit(item, _alternatives(item_kind)) for item in value]
    if origin is dict and isinstance(value, dict):
        return _plain(value)
    if isinstance(value, enum.Enum):
        value = value.value
    if not isinstance(value, str | numbers.Real | os.PathLike | torch.device):
        raise ValueError(value)
    text = str(value)
    if kind is bool:
        return _BOOLEANS[text.strip().lower()]
    if kind is int:
        with suppress(ValueError):
            return int(text)
        number = _number(text)
        if not number.is_integer():
            raise ValueError(text)
        return int(number)
    if kind is float:
        return _number(text)
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return kind("no" if text.lower() == "false" else text.lower()).value
    if kind is str:
        return text
    raise ValueError(value)


def _first_fit(value: object, kinds: list[object]) -> object:
    for kind in kinds:
        with suppress(ValueError, KeyError, yaml.YAMLError):
            return _convert(value, kind)
    raise ValueError(value)


def _describe(kind: Any) -> str:
    origin = typing.get_origin(kind) or kind
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return f"one of {', '.join(member.value for member in kind)}"
    return "a list" if origin in _SEQUENCES else _NAMES.get(origin, "null")


def coerce(key: str, value: object, annotation: object) -> Any:
    kinds = _alternatives(annotation)
    if type(None) in kinds and (value is None or (type(value) is str and value.strip().lower() in _NULLS)):
        return None
    if any(isinstance(kind, enum.EnumMeta) for kind in kinds):
        kinds = [kind for kind in kinds if kind is not str]
    try:
        if value is None or (type(value) is str and not value.strip()):
            raise ValueError(value)
        return _first_fit(value, kinds)
    except ValueError:
        expected = " or ".join(dict.fromkeys(map(_describe, kinds)))
        raise UserError(f"`{key}` must be {expected}; got {reprlib.repr(value)}.") from None
