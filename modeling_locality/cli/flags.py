"""Parsing flags. They take the same spellings and values as recipe keys."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from ..core.errors import UserError, suggest
from ..core.parsing import coerce
from ..core.validation import NOT_A_RECIPE_KEY
from .commands import COMMANDS


def _underscored(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _one_value(words: Sequence[str]) -> str | list[str]:
    """A bare flag is true, and several words are a list."""
    if not words:
        return "true"
    return words[0] if len(words) == 1 else list(words)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, epilog: str | None = None) -> None:
        super().__init__(f"locality {command}", description=COMMANDS[command], epilog=epilog, allow_abbrev=False)
        self._types: dict[str, tuple[object, object]] = {}

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def flag(self, name: str, kind: object, help: str, default: object = None, required: bool = False) -> None:
        self._types[name] = (kind, default)
        takes_list = any(word in str(kind) for word in ("list", "Sequence"))
        words: dict[str, Any] = (
            {"nargs": "?", "const": "true"} if kind is bool else {"nargs": "+" if takes_list else None}
        )
        shown = "" if default in (None, False) else f" Default: {default}."
        help = (help + shown).replace("%", "%%")
        self.add_argument(f"--{name}", help=help, required=required, metavar="BOOL" if kind is bool else "X", **words)

    def flags_of(self, options: type, omit: Sequence[str] = (), required: Sequence[str] = ()) -> None:
        """One flag per field of a dataclass, described by its docstring."""
        described = dict(re.findall(r"^\s+(\w+): (.+)$", options.__doc__ or "", re.MULTILINE))
        for field in dataclasses.fields(options):
            if field.name not in omit and field.metadata != NOT_A_RECIPE_KEY:
                default = None if field.default is dataclasses.MISSING else field.default
                self.flag(field.name, field.type, described[field.name], default, field.name in required)

    def parse_with_extras(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The declared arguments, and any other `--key value` pairs as text."""
        declared, extras = [], {}
        words: list[str] | None = None
        for argument in map(_underscored, arguments):
            name, equals, value = argument[2:].partition("=")
            if argument.startswith("--") and name not in (*self._types, "help"):
                words = extras[name] = [value] if equals else []
                words = None if equals else words
            elif words is None or argument.startswith("--"):
                declared.append(argument)
                words = None
            else:
                words.append(argument)
        if extras and not self.epilog:
            name = next(iter(extras))
            raise UserError(f"Unknown flag `--{name}`.{suggest(name, self._types)}")
        parsed = self.parse_args(declared)
        for name, (kind, default) in self._types.items():
            given = getattr(parsed, name)
            if isinstance(given, list):
                given = _one_value(given)
            setattr(parsed, name, default if given is None else coerce(name, given, kind))
        return parsed, {name: _one_value(words) for name, words in extras.items()}

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_with_extras(arguments)[0]


def flags_for(parsed: argparse.Namespace, *owners: type) -> dict[str, Any]:
    """Return the parsed flags that are fields of these dataclasses."""
    names = {field.name for owner in owners for field in dataclasses.fields(owner)}
    return {name: value for name, value in vars(parsed).items() if name in names}
