"""The result of analysing one model on one set of images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..core.provenance import Provenance
from ..metrics.intervals import bootstrap_interval
from ..metrics.layout import TokenLayout
from ..metrics.locality_accumulator import PerImage, late_layers, summarize
from .hooks import Sample
from .probes import ProbeResults
from .snapshots import BlockSnapshot


class AnalysisSettings(TypedDict):
    data: str
    image_size: list[int]
    renormalize: bool
    outlier_ratio: float
    outlier_threshold: float | None


class Origin(NamedTuple):
    """The facts from which the verdict builds its commands. `data` is None unless the photos are the user's folder."""

    model: str = "MODEL"
    base_model: str | None = None
    data: str | None = None
    converts: bool = False
    gains_from_readout: bool = False
    has_test_time_register: bool = False


@dataclass(kw_only=True, repr=False)
class Analysis:
    """One model's metrics on one set of images, with the arrays that the report draws."""

    name: str
    per_image: PerImage
    layouts: list[TokenLayout]
    settings: AnalysisSettings
    gaussians: dict[str, list[list[float]]] = field(default_factory=dict)
    norm_histograms: dict[int, np.ndarray] = field(default_factory=dict)
    outlier_places: dict[int, np.ndarray] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    provenance: Provenance | None = None
    snapshot_bytes: dict[int, int] = field(default_factory=dict)  # what one photo takes in the explorer, by layer
    snapshots: list[BlockSnapshot] = field(default_factory=list)  # one for each depth that the explorer shows
    history: list[dict[str, Any]] = field(default_factory=list)
    probes: ProbeResults | None = None
    notices: list[str] = field(default_factory=list)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return summarize(self.per_image)

    @property
    def mean_entropy(self) -> float:
        return float(np.concatenate(self.summary["entropy"]).mean())

    @property
    def block_mad(self) -> list[float]:
        """Each layer's mean MAD over its heads."""
        return [float(np.mean(heads)) for heads in self.summary["mad"]]

    @property
    def local_layer(self) -> int:
        """The layer with the lowest mean MAD."""
        return int(np.argmin(self.block_mad))

    @property
    def lowest_head(self) -> tuple[int, int]:
        """The layer and the index of the head with the lowest MAD."""
        layer = int(np.argmin([min(heads) for heads in self.summary["mad"]]))
        return layer, int(np.argmin(self.summary["mad"][layer]))

    @property
    def outlier_layer(self) -> int:
        """The block of the second half that has the most outliers. A tie goes to the later block."""
        fractions = self.summary["outlier_fraction"]
        return max(late_layers(list(range(len(fractions)))), key=lambda layer: (fractions[layer], layer))

    @cached_property
    def intervals(self) -> dict[str, list[float] | None]:
        """The headline metrics' 95% percentile bootstrap intervals over images. One image gives none."""
        return {
            "min_mad": _interval(self.per_image["mad"], np.min),
            "mean_entropy": _interval(self.per_image["entropy"], np.mean),
            "max_outlier_fraction": _interval(late_layers(self.per_image["outlier_fraction"]), np.max),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `metrics.json`."""
        record = {
            "model": self.name,
            "grid": list(self.layouts[0].grid),
            "num_prefix_tokens": self.layouts[0].num_prefix,
            "layer_grids": [list(layout.grid) for layout in self.layouts],
            **self.summary,
            "mean_entropy": self.mean_entropy,
            "intervals": self.intervals,
            **self.gaussians,
        }
        if self.probes is not None:
            record["probes"] = self.probes
        return record | {"settings": self.settings}


def _interval(layers: list[np.ndarray], reduce_heads: Callable[[np.ndarray], float]) -> list[float] | None:
    """Return the interval of a metric that is averaged over images, and then reduced over the heads of all layers."""
    values = np.concatenate(layers, axis=1).astype(np.float64)
    count = len(values)
    if count < 2:
        return None
    return bootstrap_interval(lambda drawn: reduce_heads(np.bincount(drawn, minlength=count) @ values) / count, count)
