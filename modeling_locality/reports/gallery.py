"""Sample photos with their attention and norm maps."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis.figures import Analysis
from ..analysis.recorders import centre_patch
from ..metrics.layout import TokenLayout
from .plots import short


def map_extent(layout: TokenLayout) -> tuple[float, float, float, float]:
    """Where a map lies on the input, in pixels. Patches may stop short of the right and bottom edges."""
    return 0, layout.grid[1] * layout.patch_size[1], layout.grid[0] * layout.patch_size[0], 0


def _show(axis: Axes, photo: np.ndarray, values: np.ndarray | None = None, layout: TokenLayout | None = None) -> None:
    height, width = photo.shape[:2]
    axis.imshow(photo, extent=(0, width, height, 0))
    if values is not None and layout is not None:
        axis.imshow(values, extent=map_extent(layout), cmap="inferno", alpha=0.72, vmin=0, interpolation="nearest")
    axis.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    axis.spines[:].set_visible(False)


def gallery(result: Analysis) -> Figure:
    last = len(result.layouts) - 1
    most_local = int(np.argmin([np.mean(heads) for heads in result.summary["mad"]]))
    columns = [
        ("CLS attention", "cls_attention", last),
        ("Marked patch's attention", "patch_attention", most_local),
        ("Token norm", "norms", result.outlier_layer),
    ]
    if not result.layouts[0].has_cls:
        del columns[0]
    height, width = result.samples[0].photo.shape[:2]
    size = (2.1 * (1 + len(columns)), 0.3 + 2.1 * min(height / width, 2) * len(result.samples))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(result.samples), 1 + len(columns), squeeze=False)
    for row, sample in zip(axes, result.samples, strict=True):
        _show(row[0], sample.photo)
        row[0].set_ylabel(short(sample.name, 26), fontsize=8)
        for axis, (_, kind, layer) in zip(row[1:], columns, strict=True):
            layout = result.layouts[layer]
            _show(axis, sample.photo, getattr(sample, kind)[layer], layout)
            if kind == "patch_attention":
                y, x = (np.array(centre_patch(layout)) + 0.5) * layout.patch_size
                axis.plot(x, y, marker="+", color="cyan")
    for axis, title in zip(
        axes[0], ["Input", *(f"{name}, block {layer + 1}" for name, _, layer in columns)], strict=True
    ):
        axis.set_title(title, fontsize=8)
    return figure
