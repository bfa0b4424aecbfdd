from .page import Section  # noqa: F401  # MOVED
