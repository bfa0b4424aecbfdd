"""Sample photos with their attention and norm maps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from ..analysis.figures import Analysis
from ..analysis.recorders import centre_patch
from ..metrics.layout import TokenLayout
from .plots import short


def map_extent(layout: TokenLayout) -> tuple[float, float, float, float]:
    """Where a map lies on the input, in pixels. Patches may stop short of the right and bottom edges."""
    return 0, layout.grid[1] * layout.patch_size[1], layout.grid[0] * layout.patch_size[0], 0


def _show(axis: Axes, photo: np.ndarray) -> None:
    height, width = photo.shape[:2]
    axis.imshow(photo, extent=(0, width, height, 0))
    axis.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], autoscale_on=False)
    axis.spines[:].set_visible(False)


def _columns(result: Analysis, results: Sequence[Analysis]) -> dict[str, tuple[str, int]]:
    """Return each kind of map's title and block. The model that has the most to show sets the depth for all."""

    def at_depth_of(other: Analysis, layer: int) -> int:
        return max(round((layer + 1) * len(result.layouts) / len(other.layouts)) - 1, 0)

    most_local = min(results, key=lambda each: each.summary["min_mad"])
    local_layer = int(np.argmin([np.mean(heads) for heads in most_local.summary["mad"]]))
    most_outliers = max(results, key=lambda each: each.summary["max_outlier_fraction"])
    columns = {
        "cls_attention": ("CLS attention", len(result.layouts) - 1),
        "patch_attention": ("Marked patch's attention", at_depth_of(most_local, local_layer)),
        "norms": ("Norm over the median", at_depth_of(most_outliers, most_outliers.outlier_layer)),
    }
    return {kind: column for kind, column in columns.items() if kind != "cls_attention" or result.layouts[0].has_cls}


def _maps(result: Analysis, results: Sequence[Analysis], photo: int) -> dict[str, np.ndarray]:
    maps = {kind: getattr(result.samples[photo], kind)[layer] for kind, (_, layer) in _columns(result, results).items()}
    return maps | {"norms": maps["norms"] / np.median(maps["norms"])}


def gallery(result: Analysis, results: Sequence[Analysis]) -> Figure:
    """Draw one model, at the depths and on the colour scales that it shares with all `results`."""
    columns = _columns(result, results)
    height, width = result.samples[0].photo.shape[:2]
    size = (1.9 * (1 + len(columns)), 0.3 + 1.9 * min(height / width, 2) * len(result.samples))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(result.samples), 1 + len(columns), squeeze=False)
    for photo, (row, sample) in enumerate(zip(axes, result.samples, strict=True)):
        for axis in row:
            _show(axis, sample.photo)
        row[0].set_ylabel(short(sample.name, 26), fontsize=8)
        everyones = [_maps(each, results, photo) for each in results]
        for axis, (kind, values) in zip(row[1:], _maps(result, results, photo).items(), strict=True):
            layout = result.layouts[columns[kind][1]]
            top = max(3 * (kind == "norms"), *(maps[kind].max() for maps in everyones if kind in maps))
            style = {"cmap": "inferno", "alpha": 0.72, "interpolation": "nearest"}
            axis.imshow(
                values, extent=map_extent(layout), norm=PowerNorm(1 if kind == "norms" else 0.5, 0, top), **style
            )
            if kind == "patch_attention":
                y, x = (np.array(centre_patch(layout)) + 0.5) * layout.patch_size
                axis.plot(x, y, marker="+", color="cyan")
    titles = ["Input", *(f"{name}, block {layer + 1}" for name, layer in columns.values())]
    for axis, title in zip(axes[0], titles, strict=True):
        axis.set_title(title, fontsize=7)
    return figure
