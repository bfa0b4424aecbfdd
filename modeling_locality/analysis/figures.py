"""Moved."""

from .result import Analysis  # MOVED  # noqa: F401
