from .scorer import Accuracy  # noqa: F401  # MOVED
