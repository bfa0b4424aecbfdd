"""The entry point of the `locality` command. It lies outside the package, because importing that loads torch."""

import os
from collections.abc import Sequence


def openmp_settings() -> dict[str, str]:
    """Return the environment variables that keep torch fast on a busy machine, except those that the user has set.

    After each parallel operation, an OpenMP thread spins for milliseconds while it waits for the next. On a busy
    machine it takes the core from the thread that it waits for. A short spin still bridges two operations.
    """
    if "OMP_WAIT_POLICY" in os.environ:
        return {}
    # GNU's OpenMP, which torch uses on Linux, reads the first. LLVM's and Intel's read the second.
    settings = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}
    return {name: value for name, value in settings.items() if name not in os.environ}


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.update(openmp_settings())  # OpenMP reads these only once, when torch loads it.
    from modeling_locality.commands import cli

    return cli.main(argv)
