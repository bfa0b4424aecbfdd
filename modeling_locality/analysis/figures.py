"""What an analysis found."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..metrics.layout import TokenLayout
from ..metrics.locality import PerImage, late_layers, summarize
from .recorders import Sample

_RESAMPLES = 1000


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
        figures: dict[str, tuple[list[np.ndarray], Any]] = {
            "min_mad": (self.per_image["mad"], np.min),
            "mean_entropy": (self.per_image["entropy"], np.mean),
            "max_outlier_fraction": (late_layers(self.per_image["outlier_fraction"]), np.max),
        }
        count = self.summary["num_images"]
        intervals: dict[str, list[float] | None] = dict.fromkeys(figures)
        for name, (layers, reduce) in figures.items() if count > 1 else ():
            values, rng = np.concatenate(layers, axis=1).astype(np.float64), np.random.default_rng(0)
            draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
            intervals[name] = np.percentile([reduce(drawn @ values) / count for drawn in draws], [2.5, 97.5]).tolist()
        return intervals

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
