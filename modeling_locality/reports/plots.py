"""Draws the reports' charts. Several models' analyses are drawn side by side, on shared axes."""

import base64
import warnings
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
from .page import data_url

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


def short(name: str, length: int = 44) -> str:
    return name if len(name) <= length else f"…{name[1 - length :]}"


def panels(titles: Sequence[str], rows: int = 1, columns: int = 0, **sharing: Any) -> tuple[Figure, np.ndarray]:
    """Return a figure and its `axes[row, column]`. A single title is left out, since the report already shows it."""
    columns = columns or len(titles)
    figure = Figure(figsize=(0.6 + 3.7 * columns, 0.3 + 2.7 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    if len(titles) > 1:
        for axis, title in zip(axes.flat, titles, strict=False):
            axis.set_title(short(title))
    return figure, axes


def save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=130)


def _model_panels(results: Results, rows: int, **sharing: Any) -> tuple[Figure, np.ndarray]:
    """Return a figure and its `axes[row, model]`. A single model's rows lie side by side, to fill the page."""
    if len(results) > 1:
        return panels([result.name for result in results], rows, **sharing)
    figure, axes = panels([], 1, rows)
    return figure, axes.T


def _block_axis(axis: Axes) -> None:
    axis.set_xlabel("Block")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))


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
    figure, axes = _model_panels(results, len(metrics), sharey="row")
    for row, metric in zip(axes, metrics, strict=True):
        for axis, result in zip(row, results, strict=True):
            per_head = (result.summary | result.gaussians)[metric]
            blocks, values = _blocks_and_values(per_head)
            axis.plot(np.unique(blocks), [np.mean(heads) for heads in per_head if heads], color="0.6", zorder=1)
            axis.scatter(blocks, values, c=blocks, cmap="viridis", s=18, alpha=0.85, linewidths=0)
            axis.update_datalim([(1, 0)])
            _block_axis(axis)
        row[0].set_ylabel(LABELS[metric])
    return figure


def draw_plane(figure: Figure, axes: np.ndarray, summaries: Sequence[Mapping[str, Any]]) -> None:
    """Draw each summary's heads in the MAD-entropy plane, coloured by depth, and hide the axes that are left over."""
    for axis, summary in zip(axes.flat, summaries, strict=False):
        blocks, mad = _blocks_and_values(summary["mad"])
        depth = (blocks - 1) / max(blocks.max() - 1, 1)
        dots = axis.scatter(mad, np.concatenate(summary["entropy"]), c=depth, vmin=0, vmax=1, s=20, linewidths=0)
        axis.update_datalim([(0, 0), (0, 1)])
        axis.set_xlabel(LABELS["mad"])
        axis.tick_params(labelbottom=True)  # a shared axis hides them above the last row, which may be partly empty
    for axis in axes.flat[len(summaries) :]:
        axis.set_visible(False)
    for axis in axes[:, 0]:
        axis.set_ylabel(LABELS["entropy"])
    figure.colorbar(dots, ax=axes, ticks=[0, 1], label="Block").set_ticklabels(["first", "last"])


def plane(results: Results) -> Figure:
    figure, axes = panels([result.name for result in results], sharex=True, sharey=True)
    draw_plane(figure, axes, [result.summary for result in results])
    return figure


def outliers(results: Results) -> Figure:
    """Draw each block's distribution of token norms, and above that its share of outliers if there are any."""
    largest_share = max(max(result.summary["outlier_fraction"]) for result in results)
    figure, axes = _model_panels(results, 2 if largest_share else 1, sharey="row")
    shown_norms = []
    for share_axis, norm_axis, result in zip(axes[0], axes[-1], results, strict=True):
        blocks = np.arange(1, len(result.layouts) + 1)
        if largest_share:
            share_axis.bar(blocks, result.summary["outlier_fraction"], color="#c2452d")
            share_axis.set_ylim(0, max(0.01, 1.1 * largest_share))
            share_axis.yaxis.set_major_formatter(PercentFormatter(1))
        counts = np.stack([result.norm_histograms[layer] for layer in range(len(blocks))], axis=1)
        used_bins = np.flatnonzero(counts.any(1))
        shown_norms += [NORM_EDGES[used_bins[0]], NORM_EDGES[used_bins[-1] + 1]]
        share = np.ma.masked_equal(counts / counts.sum(0), 0)
        mesh = norm_axis.pcolormesh(np.r_[0, blocks] + 0.5, NORM_EDGES, share, norm=LogNorm(1e-5, 1), cmap="Blues")
        if result.layouts[0].num_prefix:
            prefix_blocks, norms = _blocks_and_values(result.summary["prefix_norms"])
            norm_axis.scatter(prefix_blocks, norms, marker="_", color="#c2452d", label="prefix tokens (mean)")
            norm_axis.legend(loc="lower right")
            shown_norms += norms[norms > 0].tolist()
        _block_axis(share_axis)
        _block_axis(norm_axis)
    axes[0, 0].set_ylabel("Outlier patches")
    axes[-1, 0].set(ylabel="Token norm", yscale="log", ylim=(min(shown_norms) / 1.3, max(shown_norms) * 1.3))
    _plain_log(axes[-1, 0].yaxis)
    _plain_log(figure.colorbar(mesh, ax=list(axes[-1]), label="Share of patches").ax.yaxis)
    return figure


def outlier_places(results: Results) -> Figure | None:
    results = [result for result in results if result.summary["max_outlier_fraction"]]
    if not results:
        return None
    shares = [result.outlier_places[result.outlier_layer] / result.summary["num_images"] for result in results]
    top = max(share.max() for share in shares)
    figure, axes = panels([result.name for result in results])
    for axis, result, share in zip(axes.flat, results, shares, strict=True):
        image = axis.imshow(share, vmin=0, vmax=top, cmap="magma")
        axis.set(xticks=[], yticks=[], xlabel=f"Block {result.outlier_layer + 1}")
    figure.colorbar(image, ax=axes, label="Images with an outlier here", format=PercentFormatter(1))
    return figure


def history(results: Results) -> Figure | None:
    results = [result for result in results if result.history]
    if not results:
        return None
    figure, axes = _model_panels(results, 2, sharey="row")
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
        column[0].legend()
    return figure


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the HTML gives such names in full
        yield


def picture(
    folder: Path, name: str, draw: Callable[[], Figure | None], caption: str = "", has_photos: bool = False
) -> list[tuple[str, str]]:
    """Save what `draw` returns as `name.png`, and return it as a section's `pictures`, which are empty for None."""
    path = folder / f"{name}.png"
    with drawing():
        figure = draw()
        if figure is None:
            return []
        folder.mkdir(parents=True, exist_ok=True)
        save_figure(figure, path)
    if has_photos:
        with Image.open(path) as image:
            return [(caption, data_url(image))]
    return [(caption, f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}")]
