"""The `locality` command. Each subcommand is one file that parses, calls and prints."""

import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..core.errors import Interrupted, RunError, UserError, suggest
from ..core.progress import show_messages
from .commands import COMMANDS


def _usage() -> str:
    listed = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return f"usage: locality COMMAND ...\n\n{listed}\n\n`locality COMMAND --help` gives a command's options."


def _fail(error: BaseException, status: int) -> int:
    message = str(error)
    if message.startswith("Caught "):  # a data loader worker's error arrives wrapped in its traceback
        message = message.rpartition(f"{type(error).__name__}: ")[2].strip()
    print(message if isinstance(error, KeyboardInterrupt) else f"error: {message}", file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _usage())
        return 0
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name!r}.{suggest(name, COMMANDS)} See `locality --help`.")
        show_messages()
        import_module(f".{name}", __name__).run(arguments)
    except UserError as error:
        return _fail(error, 2)
    except (RunError, OSError) as error:
        return _fail(error, 1)
    except Interrupted as error:
        return _fail(error, 128 + error.signal_number)
    except KeyboardInterrupt:
        return _fail(KeyboardInterrupt("Interrupted."), 130)
    return 0
