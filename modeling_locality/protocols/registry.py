"""The protocols by name."""  # MOVED

from collections.abc import Callable

from ..backbones.loading import ModelSource
from ..data.options import DataOptions, MaskOptions
from .hummingbird import score_hummingbird
from .lost import score_lost
from .options import EvaluationOptions
from .pooled import score_knn, score_linear
from .scored import Scored

PROTOCOLS: dict[str, Callable[[ModelSource, DataOptions, MaskOptions, EvaluationOptions], Scored]] = {
    "knn": score_knn,
    "linear": score_linear,
    "hummingbird": score_hummingbird,
    "lost": score_lost,
}
