"""Showing this package's messages on a terminal."""

import io
import logging
import sys

import transformers


def show_messages(prefix: str = "") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be text that the terminal has
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("modeling_locality")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    logger.handlers[0].setFormatter(logging.Formatter(f"{prefix}%(message)s"))
    # Keep download bars, and drop the one that every load and save of a model would draw.
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
