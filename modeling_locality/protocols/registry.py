"""The protocols by name."""

from collections.abc import Callable
from functools import partial

from ..backbones.loading import ModelSource
from ..data.options import DataOptions, MaskOptions
from .hummingbird import score_hummingbird
from .lost import score_lost
from .options import EvaluationOptions
from .pooled import score_features
from .scored import Scored

PROTOCOLS: dict[str, Callable[[ModelSource, DataOptions, MaskOptions, EvaluationOptions], Scored]] = {
    "knn": partial(score_features, "knn"),
    "linear": partial(score_features, "linear"),
    "hummingbird": score_hummingbird,
    "lost": score_lost,
}
