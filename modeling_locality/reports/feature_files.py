from .features_result import require_free_for_features, write_features  # noqa: F401  # MOVED
