from .formatting import markdown_table, markdown_text  # noqa: F401  # MOVED
