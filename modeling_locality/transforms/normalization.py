from .processors import as_photo, mean_and_std, normalize  # noqa: F401  # MOVED
