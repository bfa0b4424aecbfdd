"""Moved."""

from .scored import compared  # MOVED  # noqa: F401
