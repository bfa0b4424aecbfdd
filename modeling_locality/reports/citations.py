from .card import Citation  # noqa: F401  # MOVED
