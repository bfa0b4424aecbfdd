"""Parses a subcommand's flags. They take the same spellings and values as recipe keys."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from ...core.errors import UserError, suggest
from ...core.options import Key, coerce, keys_of


def help_texts(owner: type) -> dict[str, str]:
    """Return what a dataclass's docstring says about each of its keys."""
    documented = dict(re.findall(r"^\s+(\w+): (.+)$", owner.__doc__ or "", re.MULTILINE))
    return {name: documented[name] for name in keys_of(owner)}


class Parser(argparse.ArgumentParser):
    """The parser of one subcommand's `arguments`. It raises a `UserError` where argparse would exit."""

    def __init__(self, prog: str, description: str | None, arguments: Sequence[str]) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self._arguments = arguments
        self._flags: dict[str, Key] = {}
        self._group = self.add_argument_group()  # where the help lists the next flag

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_flag(self, name: str, kind: object, help: str, default: object = None, required: bool = False) -> None:
        """Add a flag of the command itself."""
        self._add(name, Key("command", kind, default), help, required)

    def add_options(self, owner: type, omit: Collection[str] = (), required: Collection[str] = ()) -> None:
        """Add one flag for each field of a dataclass. The help texts come from the dataclass's docstring."""
        self._group = self.add_argument_group(str(owner.__doc__).partition(".")[0])
        texts = help_texts(owner)
        for name, key in keys_of(owner).items():
            if name not in omit:
                self._add(name, key, texts[name], name in required)

    def list_keys(self, title: str, texts: Mapping[str, str]) -> None:
        """List some of the undeclared flags in the help. Each is written as it is shown, such as `pooling prr`."""
        self._group = self.add_argument_group(title)
        for flag, text in texts.items():
            name, _, value = flag.partition(" ")
            self._group.add_argument(f"--{name}", help=text, metavar=value or "X", default=argparse.SUPPRESS)

    def format_help(self) -> str:
        """Return the help. Its usage line names only what is required, because all flags are listed below it."""
        required = [action for action in self._actions if action.required]
        words = [" ".join([*action.option_strings, str(action.metavar or action.dest.upper())]) for action in required]
        self.usage = " ".join([self.prog, *words, "[options]"])
        return super().format_help()

    def _add(self, name: str, key: Key, help: str, required: bool) -> None:
        self._flags[name] = key
        if key.default:
            help += f" Default: {key.default}."
        action = self._group.add_argument(f"--{name}", help=help.replace("%", "%%"), required=required, metavar="X")
        if key.annotation is bool:
            action.nargs = "?"
            action.const = "true"
            action.metavar = "BOOL"
        elif re.search("list|Sequence", str(key.annotation)):
            action.nargs = "+"

    def parse(self, allow_undeclared: bool = False) -> tuple[argparse.Namespace, dict[str, Any]]:
        """Return the command's own arguments as typed values, and the other flags that were given as text.

        The text goes to the command's public function, which parses it just as it parses a Python caller's options.
        """
        declared, options = self._split_off_undeclared()
        if options and not allow_undeclared:
            name = next(iter(options))
            raise UserError(f"Unknown flag `--{name}`.{suggest(name, self._flags)}")
        args = self.parse_args(declared)
        for name, key in self._flags.items():
            given = vars(args).pop(name)
            if isinstance(given, list):
                given = _flag_value(given)
            if key.owner == "command":
                setattr(args, name, key.default if given is None else coerce(name, given, key.annotation))
            elif given is not None:
                options[name] = given
        return args, options

    def _split_off_undeclared(self) -> tuple[list[str], dict[str, Any]]:
        """Return the arguments that argparse knows, and each other flag's value. Dashes in names become underscores."""
        declared: list[str] = []
        undeclared: dict[str, list[str]] = {}
        open_flag = None  # the undeclared flag that the next words belong to
        for argument in self._arguments:
            if not argument.startswith("--"):
                (declared if open_flag is None else undeclared[open_flag]).append(argument)
                continue
            name, equals, value = argument[2:].partition("=")
            name = name.replace("-", "_")
            open_flag = None
            if name in self._flags or name == "help":
                declared.append(f"--{name}{equals}{value}")
            elif equals:
                undeclared[name] = [value]
            else:
                undeclared[name] = []
                open_flag = name
        return declared, {name: _flag_value(words) for name, words in undeclared.items()}


def _flag_value(words: list[str]) -> str | list[str]:
    """Return the value of the words after a flag. No word means true, and several words are a list."""
    if not words:
        return "true"
    return words[0] if len(words) == 1 else words
