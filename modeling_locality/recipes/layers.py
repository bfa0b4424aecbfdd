"""Forwards a moved name."""

from .files import overridden  # noqa: F401  # MOVED
