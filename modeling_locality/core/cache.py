from .locations import cached_folder  # noqa: F401  # MOVED
