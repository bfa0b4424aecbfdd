"""Moved."""

from .hooks import SdpaHook as ListeningToSdpa  # MOVED  # noqa: F401
