from .formatting import html_table  # noqa: F401  # MOVED
