from .compat import replaced  # noqa: F401  # MOVED
