from .formatting import cell_text, single_figures  # noqa: F401  # MOVED
