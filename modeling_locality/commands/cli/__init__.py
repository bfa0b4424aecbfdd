"""The `locality` command: runs a subcommand, and turns its errors into a message and an exit status."""

import sys
from collections.abc import Sequence

from ... import __version__
from ...core.errors import Interrupted, RunError, UserError, suggest
from ...core.progress import show_messages
from .commands import COMMANDS
from .flags import Parser

_SUMMARIES = "\n".join(f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items())
_USAGE = f"usage: locality COMMAND ...\n\n{_SUMMARIES}\n\n`locality COMMAND --help` gives a command's options."


def main(argv: Sequence[str] | None = None) -> int:
    """Run `locality` with these arguments, or else with the process's own, and return the exit status."""
    if argv is None:
        argv = sys.argv[1:]
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _USAGE)
        return 0
    try:
        if name not in COMMANDS:
            raise UserError(f"There is no command {name!r}.{suggest(name, COMMANDS)} See `locality --help`.")
        show_messages()
        command = COMMANDS[name]
        command(Parser(f"locality {name}", command.__doc__, arguments))
    except (UserError, RunError, OSError) as error:
        message = str(error)
        if message.startswith("Caught "):  # torch wraps an error from a data loader's worker in that worker's traceback
            message = message.rpartition(f"{type(error).__name__}: ")[2].strip()
        print(f"error: {message}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Interrupted as error:
        print(error, file=sys.stderr)
        return 128 + error.signal_number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
