"""Moved."""

from .pooled import Features, knn_scores  # MOVED  # noqa: F401
