from ..metrics.review import Curves, Review  # noqa: F401  # MOVED
