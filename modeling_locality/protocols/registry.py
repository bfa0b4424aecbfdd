"""The protocols by name."""

from collections.abc import Callable
from functools import partial

from ..backbones.loading import ModelSource
from ..core.storage import Json
from ..data.options import DataOptions, MaskOptions
from .hummingbird import score_hummingbird
from .lost import score_lost
from .options import EvaluationOptions
from .pooled import score_features

PROTOCOLS: dict[str, Callable[[ModelSource, DataOptions, MaskOptions, EvaluationOptions], Json]] = {
    "knn": partial(score_features, "knn"),
    "linear": partial(score_features, "linear"),
    "hummingbird": score_hummingbird,
    "lost": score_lost,
}
