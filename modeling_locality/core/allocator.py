from .devices import keep_freed_memory  # noqa: F401  # MOVED
