"""Draws sample photos with their attention and norm maps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from ..analysis.explored_blocks import same_depth
from ..analysis.hooks import centre_patch
from ..analysis.result import Analysis
from ..metrics.layout import TokenLayout
from .plots import short

_TITLES = {"cls_attention": "CLS attention", "patch_attention": "Patch's attention", "norms": "Token norms"}


def map_extent(layout: TokenLayout) -> tuple[float, float, float, float]:
    """Return where a map lies on the input, in pixels. Patches may stop short of the right and bottom edges."""
    return 0, layout.grid[1] * layout.patch_size[1], layout.grid[0] * layout.patch_size[0], 0


def _layers(result: Analysis, results: Sequence[Analysis]) -> dict[str, int]:
    """Choose the layer for each kind of map. The model with the strongest effect sets the relative depth for all."""
    most_local = min(results, key=lambda other: other.summary["min_mad"])
    most_outliers = max(results, key=lambda other: other.summary["max_outlier_fraction"])
    layers = {"cls_attention": len(result.layouts) - 1} if result.layouts[0].has_cls else {}
    [layers["patch_attention"]] = same_depth([result], most_local, most_local.local_layer)
    [layers["norms"]] = same_depth([result], most_outliers, most_outliers.outlier_layer)
    return layers


def _draw_maps(axes: Sequence[Axes], result: Analysis, kind: str, layer: int) -> None:
    """Draw one kind of map on each sample photo, with a colour bar under them."""
    layout = result.layouts[layer]
    maps = [getattr(sample, kind)[layer] for sample in result.samples]
    if kind == "norms":
        maps = [values / np.median(values) for values in maps]
        scale = PowerNorm(1, 0, max(np.max(maps), 3))
        label = "Times the median"
    else:
        maps = [values / max(values.max(), 1e-30) for values in maps]
        scale = PowerNorm(0.5, 0, 1)
        label = "Share of the peak"
    for axis, values in zip(axes, maps, strict=True):
        image = axis.imshow(values, "inferno", scale, extent=map_extent(layout), alpha=0.72, interpolation="nearest")
        if kind == "patch_attention":
            y, x = (np.array(centre_patch(layout)) + 0.5) * layout.patch_size
            axis.plot(x, y, marker="+", color="cyan")
    axes[0].set_title(f"{_TITLES[kind]},\nblock {layer + 1}", fontsize=9)
    axes[0].figure.colorbar(image, axes[-1].inset_axes((0.08, -0.1, 0.84, 0.06)), orientation="horizontal", label=label)


def gallery(result: Analysis, results: Sequence[Analysis]) -> Figure:
    """Draw a column of photos and a column for each kind of map, at the depths that all `results` share."""
    layers = _layers(result, results)
    height, width = result.samples[0].photo.shape[:2]
    size = (1.75 * (1 + len(layers)), 1.1 + 1.6 * min(height / width, 2) * len(result.samples))
    figure = Figure(figsize=size, layout="constrained")
    cells = figure.subfigures(1, 1 + len(layers), squeeze=False)[0]
    columns = [cell.subplots(len(result.samples), squeeze=False)[:, 0] for cell in cells]
    for axes in columns:
        for axis, sample in zip(axes, result.samples, strict=True):
            axis.imshow(sample.photo, extent=(0, width, height, 0))
            axis.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], autoscale_on=False, frame_on=False)
    for axis, sample in zip(columns[0], result.samples, strict=True):
        axis.set_ylabel(short(sample.name, 20), fontsize=8)
    columns[0][0].set_title(f"Input of\n{short(result.name, 22)}", fontsize=9)
    columns[0][-1].set_xlabel("\n\n")  # as high as the other columns' colour bars
    for axes, (kind, layer) in zip(columns[1:], layers.items(), strict=True):
        _draw_maps(list(axes), result, kind, layer)
    return figure
