from .locations import shipped  # noqa: F401  # MOVED
