from .formatting import html_table, png_bytes  # noqa: F401  # MOVED
