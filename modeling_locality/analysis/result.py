"""What an analysis found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..metrics.intervals import bootstrap_interval
from ..metrics.layout import TokenLayout
from ..metrics.locality_accumulator import PerImage, late_layers, summarize
from .hooks import Sample
from .snapshots import BlockSnapshot


def _interval(layers: list[np.ndarray], over_heads: Callable[[np.ndarray], float]) -> list[float] | None:
    """The interval of a figure that is a mean over images, and then reduced `over_heads` of all layers."""
    values = np.concatenate(layers, axis=1).astype(np.float64)
    count = len(values)
    if count < 2:
        return None

    def figure(drawn: np.ndarray) -> float:
        return over_heads(np.bincount(drawn, minlength=count) @ values) / count

    return bootstrap_interval(figure, count)


class Origin(NamedTuple):
    """What a command that cures the model needs. `data` is None for photos that are not the user's own folder."""

    model: str = "MODEL"
    data: str | None = None
    converts: bool = False
    gains_from_readout: bool = False
    has_test_time_register: bool = False


@dataclass(kw_only=True, repr=False)
class Analysis:
    """One model's figures on one set of images, and what the report draws."""

    name: str
    per_image: PerImage
    layouts: list[TokenLayout]
    settings: dict[str, Any]
    gaussians: dict[str, list[list[float]]] = field(default_factory=dict)
    norm_histograms: dict[int, np.ndarray] = field(default_factory=dict)
    outlier_places: dict[int, np.ndarray] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    snapshots: list[BlockSnapshot] = field(default_factory=list)  # for the explorer, the most wanted first
    history: list[dict[str, Any]] = field(default_factory=list)
    probes: dict[str, Any] | None = None
    notices: list[str] = field(default_factory=list)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return summarize(self.per_image)

    @property
    def mean_entropy(self) -> float:
        return float(np.concatenate(self.summary["entropy"]).mean())

    @property
    def outlier_layer(self) -> int:
        """The block of the second half with the most outliers; the latest of equals."""
        fractions = self.summary["outlier_fraction"]
        return max(late_layers(list(range(len(fractions)))), key=lambda layer: (fractions[layer], layer))

    @cached_property
    def intervals(self) -> dict[str, list[float] | None]:
        """95% percentile bootstrap intervals over images. One image gives none."""
        return {
            "min_mad": _interval(self.per_image["mad"], np.min),
            "mean_entropy": _interval(self.per_image["entropy"], np.mean),
            "max_outlier_fraction": _interval(late_layers(self.per_image["outlier_fraction"]), np.max),
        }

    def to_dict(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        first = self.layouts[0]
        return {
            "model": self.name,
            "grid": list(first.grid),
            "num_prefix_tokens": first.num_prefix,
            "layer_grids": [list(layout.grid) for layout in self.layouts],
            **self.summary,
            "mean_entropy": self.mean_entropy,
            "intervals": self.intervals,
            **self.gaussians,
            **({} if self.probes is None else {"probes": self.probes}),
            "settings": self.settings,
        }
