"""Draws sample photos with their attention and norm maps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from ..analysis.hooks import centre_patch
from ..analysis.result import Analysis
from ..metrics.layout import TokenLayout
from .plots import short

_TITLES = {"cls_attention": "CLS attention", "patch_attention": "Marked patch's attention", "norms": "Norm / median"}


def map_extent(layout: TokenLayout) -> tuple[float, float, float, float]:
    """Return where a map lies on the input, in pixels. Patches may stop short of the right and bottom edges."""
    return 0, layout.grid[1] * layout.patch_size[1], layout.grid[0] * layout.patch_size[0], 0


def _layers(result: Analysis, results: Sequence[Analysis]) -> dict[str, int]:
    """Choose the layer for each kind of map. The model with the strongest effect sets the relative depth for all."""

    def at_same_depth(other: Analysis, layer: int) -> int:
        return max(round((layer + 1) * len(result.layouts) / len(other.layouts)) - 1, 0)

    most_local = min(results, key=lambda other: other.summary["min_mad"])
    local_layer = int(np.argmin([np.mean(heads) for heads in most_local.summary["mad"]]))
    most_outliers = max(results, key=lambda other: other.summary["max_outlier_fraction"])
    layers = {"cls_attention": len(result.layouts) - 1} if result.layouts[0].has_cls else {}
    layers["patch_attention"] = at_same_depth(most_local, local_layer)
    layers["norms"] = at_same_depth(most_outliers, most_outliers.outlier_layer)
    return layers


def _maps(result: Analysis, results: Sequence[Analysis], photo: int) -> dict[str, np.ndarray]:
    maps = {kind: getattr(result.samples[photo], kind)[layer] for kind, layer in _layers(result, results).items()}
    return maps | {"norms": maps["norms"] / np.median(maps["norms"])}


def gallery(result: Analysis, results: Sequence[Analysis]) -> Figure:
    """Draw one model's maps, at the depths and on the colour scales that it shares with all `results`."""
    layers = _layers(result, results)
    height, width = result.samples[0].photo.shape[:2]
    size = (1.9 * (1 + len(layers)), 0.3 + 1.9 * min(height / width, 2) * len(result.samples))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(result.samples), 1 + len(layers), squeeze=False)
    for photo, (row, sample) in enumerate(zip(axes, result.samples, strict=True)):
        height, width = sample.photo.shape[:2]
        for axis in row:
            axis.imshow(sample.photo, extent=(0, width, height, 0))
            axis.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], autoscale_on=False, frame_on=False)
        row[0].set_ylabel(short(sample.name, 26), fontsize=8)
        all_maps = [_maps(other, results, photo) for other in results]
        for axis, (kind, values) in zip(row[1:], _maps(result, results, photo).items(), strict=True):
            layout = result.layouts[layers[kind]]
            peak = max(maps[kind].max() for maps in all_maps if kind in maps)
            scale = PowerNorm(1, 0, max(peak, 3)) if kind == "norms" else PowerNorm(0.5, 0, peak)
            axis.imshow(values, "inferno", scale, extent=map_extent(layout), alpha=0.72, interpolation="nearest")
            if kind == "patch_attention":
                y, x = (np.array(centre_patch(layout)) + 0.5) * layout.patch_size
                axis.plot(x, y, marker="+", color="cyan")
    axes[0, 0].set_title("Input", fontsize=7)
    for axis, (kind, layer) in zip(axes[0, 1:], layers.items(), strict=True):
        axis.set_title(f"{_TITLES[kind]}, block {layer + 1}", fontsize=7)
    return figure
