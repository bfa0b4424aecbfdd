"""Moved."""

from .scored import mask_details  # MOVED  # noqa: F401
