"""Draws the reports' charts. Several models' analyses are drawn side by side, on shared axes.

Each panel is a subfigure with its own title, labels and colour bar, so that a narrow page can put one under another.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from ..analysis.hooks import NORM_EDGES
from ..analysis.result import Analysis
from .page import Picture, data_url

Results = Sequence[Analysis]
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a name is text
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
}
LABELS = {
    "mad": "MAD (share of the diagonal)",
    "entropy": "Entropy (1 = uniform)",
    "self_attention": "Attention on the patch itself",
    "prefix_attention": "Attention on prefix tokens",
    "gaussian_width": "Gaussian width (patches)",
    "gaussian_strength": "Gaussian strength (logits)",
}


def short(name: str, length: int = 40) -> str:
    return name if len(name) <= length else f"…{name[1 - length :]}"


def panels(titles: Sequence[str], columns: int = 0, share: str = "") -> tuple[Figure, list[Axes]]:
    """Return a figure with a titled panel for each title. `share` is `row` for each row's y axis, or `all` for both."""
    columns = columns or len(titles)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(3.7 * columns, 3 * rows), layout="constrained")
    axes: list[Axes] = []
    for index, (cell, title) in enumerate(
        zip(figure.subfigures(rows, columns, squeeze=False).flat, titles, strict=False)
    ):
        axis = cell.add_subplot(title=short(title))
        if share == "all" and index:
            axis.sharex(axes[0])
            axis.sharey(axes[0])
        elif share == "row" and index % columns:
            axis.sharey(axes[index - index % columns])
        axes.append(axis)
    return figure, axes


def save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=130)


def _model_panels(results: Results, rows: int) -> tuple[Figure, np.ndarray]:
    """Return a figure and its `axes[row, model]`. A single model's rows lie side by side, to fill the page."""
    names = [result.name for result in results] * rows
    figure, axes = panels(names, len(results), "row") if len(results) > 1 else panels(names)
    return figure, np.reshape(np.array(axes), (rows, -1))


def _block_axis(axis: Axes, depth: int) -> None:
    axis.set(xlabel="Block", xlim=(0.5, depth + 0.5))
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _plain_log(axis: Axis) -> None:
    """Label a log axis with plain numbers. The default labels are math text, which `STYLE` turns off."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _blocks_and_values(per_head: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(1, len(per_head) + 1), [len(heads) for heads in per_head]), np.concatenate(per_head)


def by_head(results: Results, *metrics: str) -> Figure | None:
    """Draw each metric with a dot per head, and a line through the blocks' means."""
    results = [result for result in results if metrics[0] in result.summary | result.gaussians]
    if not results:
        return None
    figure, axes = _model_panels(results, len(metrics))
    for row, metric in zip(axes, metrics, strict=True):
        for axis, result in zip(row, results, strict=True):
            per_head = (result.summary | result.gaussians)[metric]
            blocks, values = _blocks_and_values(per_head)
            axis.plot(np.unique(blocks), [np.mean(heads) for heads in per_head if heads], color="0.6", zorder=1)
            axis.scatter(blocks, values, c=blocks, cmap="viridis", s=18, alpha=0.85, linewidths=0)
            axis.update_datalim([(1, 0)])
            axis.set_ylabel(LABELS[metric])
            _block_axis(axis, len(per_head))
    return figure


def mad_by_block(results: Results) -> Figure:
    """Draw each block's mean MAD, with a line per model. Models of different depths are stretched to one length."""
    depths = {len(result.layouts) for result in results}
    figure = Figure(figsize=(4.2, 3 + 0.2 * len(results)), layout="constrained")
    axis = figure.add_subplot(ylabel=LABELS["mad"])
    lines = []
    for result in results:
        blocks = np.arange(1, len(result.layouts) + 1)
        lines += axis.plot(blocks if len(depths) == 1 else blocks / len(blocks), result.block_mad, ".-")
    axis.set_ylim(bottom=0)
    if len(depths) == 1:
        _block_axis(axis, *depths)
    else:
        axis.set_xlabel("Share of the model's blocks")
    figure.legend(lines, [short(result.name) for result in results], loc="outside lower left")
    return figure


def plane(summaries: Mapping[str, Mapping[str, Any]], columns: int = 0) -> Figure:
    """Draw each named summary's heads in the MAD-entropy plane, coloured by depth."""
    figure, axes = panels(list(summaries), columns, "all")
    for axis, summary in zip(axes, summaries.values(), strict=True):
        blocks, mad = _blocks_and_values(summary["mad"])
        dots = axis.scatter(mad, np.concatenate(summary["entropy"]), c=blocks, s=20, linewidths=0)
        axis.update_datalim([(0, 0), (0, 1)])
        axis.set(xlabel=LABELS["mad"], ylabel=LABELS["entropy"])
        axis.figure.colorbar(dots, ticks=[1, blocks.max()], label="Block")
    return figure


def outliers(results: Results) -> Figure:
    """Draw each block's distribution of token norms, and above that its share of outliers if there are any."""
    largest_share = max(max(result.summary["outlier_fraction"]) for result in results)
    figure, axes = _model_panels(results, 2 if largest_share else 1)
    shown_norms = []
    for share_axis, norm_axis, result in zip(axes[0], axes[-1], results, strict=True):
        blocks = np.arange(1, len(result.layouts) + 1)
        if largest_share:
            share_axis.bar(blocks, result.summary["outlier_fraction"], color="#c2452d")
            share_axis.set(ylabel="Outlier patches", ylim=(0, max(0.01, 1.1 * largest_share)))
            share_axis.yaxis.set_major_formatter(PercentFormatter(1))
        counts = np.stack([result.norm_histograms[layer] for layer in range(len(blocks))], axis=1)
        used_bins = np.flatnonzero(counts.any(1))
        shown_norms += [NORM_EDGES[used_bins[0]], NORM_EDGES[used_bins[-1] + 1]]
        share = np.ma.masked_equal(counts / counts.sum(0), 0)
        mesh = norm_axis.pcolormesh(np.r_[0, blocks] + 0.5, NORM_EDGES, share, norm=LogNorm(1e-5, 1), cmap="Blues")
        if result.layouts[-1].num_prefix:
            prefix_blocks, norms = _blocks_and_values(result.summary["prefix_norms"])
            norm_axis.scatter(prefix_blocks, norms, marker="_", color="#c2452d", label="prefix tokens (mean)")
            norm_axis.legend(loc="lower right")
            shown_norms += norms[norms > 0].tolist()
        _block_axis(share_axis, len(blocks))
        _block_axis(norm_axis, len(blocks))
        _plain_log(norm_axis.figure.colorbar(mesh, label="Share of patches").ax.yaxis)
    for axis in axes[-1]:
        axis.set(ylabel="Token norm", yscale="log", ylim=(min(shown_norms) / 2, max(shown_norms) * 1.3))
        _plain_log(axis.yaxis)
    return figure


def outlier_places(results: Results) -> Figure | None:
    results = [result for result in results if result.summary["max_outlier_fraction"]]
    if not results:
        return None
    shares = [result.outlier_places[result.outlier_layer] / result.summary["num_images"] for result in results]
    figure, axes = panels([result.name for result in results])
    for axis, result, share in zip(axes, results, shares, strict=True):
        image = axis.imshow(share, vmin=0, cmap="magma")
        axis.set(xticks=[], yticks=[], xlabel=f"Block {result.outlier_layer + 1}")
        axis.figure.colorbar(image, label="Images with an outlier here", format=PercentFormatter(1))
    return figure


def history(results: Results) -> Figure | None:
    results = [result for result in results if result.history]
    if not results:
        return None
    figure, axes = _model_panels(results, 2)
    for column, result in zip(axes.T, results, strict=True):
        entries = [entry for entry in result.history if entry.get("eval_set") == result.history[0].get("eval_set")]
        steps = [entry["step"] for entry in entries]  # of the first evaluation set
        for axis, metric, title in zip(column, ("mad", "entropy"), ("MAD", "entropy"), strict=True):
            lowest = np.transpose([list(map(min, entry[metric])) for entry in entries])  # (blocks, steps)
            colors = matplotlib.colormaps["viridis"](np.linspace(0, 1, len(lowest)))
            for block, (values, color) in enumerate(zip(lowest, colors, strict=True), 1):
                label = f"block {block}" if block in (1, len(lowest)) else None
                axis.plot(steps, values, color=color, marker=".", label=label)
            axis.set(xlabel="Training step", ylabel=f"Lowest {title} of a block")
            axis.legend()
    return figure


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the HTML gives such names in full
        yield


def picture(
    folder: Path, name: str, draw: Callable[[], Figure | None], caption: str = "", has_photos: bool = False
) -> list[Picture]:
    """Save what `draw` returns as `name.png`, and return a picture for each row of its panels. None gives none."""
    path = folder / f"{name}.png"
    with drawing():
        figure = draw()
        if figure is None:
            return []
        folder.mkdir(parents=True, exist_ok=True)
        save_figure(figure, path)
    boxes = [cell.bbox_relative.extents for cell in figure.subfigs if cell.axes or cell.legends] or [(0, 0, 1, 1)]
    rows = defaultdict(list)
    with Image.open(path) as image:
        for left, bottom, right, top in boxes:
            width, height = image.size
            part = image.crop((left * width, (1 - top) * height, right * width, (1 - bottom) * height))
            rows[round(top, 3)].append(data_url(part, "JPEG" if has_photos else "PNG"))
    return [(caption, *parts) for parts in rows.values()]
