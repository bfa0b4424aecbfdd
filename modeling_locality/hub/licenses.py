from .upload import require_license  # noqa: F401  # MOVED
