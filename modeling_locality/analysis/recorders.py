"""Moved."""

from .hooks import NORM_EDGES, Sample, centre_patch  # MOVED  # noqa: F401
