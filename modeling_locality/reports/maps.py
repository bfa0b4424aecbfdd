"""Attention, similarity and PCA maps over photos, which can be saved as pictures or shown in a notebook."""

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..analysis.features.frames import Frame
from ..core.options import require_choice

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_DRAWN_IMAGES = 16

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Drawable(ABC):
    """A result that can draw its first 16 images."""

    @abstractmethod
    def figure(self) -> "Figure":
        """Return a new matplotlib figure."""

    def _write(self, file: Path | io.BytesIO, kind: str) -> None:
        from .plots import drawing  # matplotlib is slow to import

        with drawing():
            self.figure().savefig(file, format=kind, dpi=110)

    def save(self, path: str | os.PathLike) -> Path:
        """Save the picture as PNG, SVG or PDF, by the suffix of `path`."""
        path = Path(path).expanduser()
        require_choice("The picture's suffix", path.suffix.lower(), PICTURE_SUFFIXES)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write(path, path.suffix.lower()[1:])
        return path

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self._write(buffer, "png")
        return buffer.getvalue()


def _photo_panels(frames: Sequence[Frame], titles: Sequence[str]) -> tuple["Figure", np.ndarray]:
    """Return a figure and its `axes[image, panel]`, each showing its photo. Photos with few panels share a row."""
    from matplotlib.figure import Figure

    frames = frames[:MAX_DRAWN_IMAGES]
    photos_per_row = min(len(frames), max(1, 6 // len(titles)))
    columns = min(photos_per_row * len(titles), 7)
    cells_per_photo = len(titles) if len(titles) <= columns else math.ceil(len(titles) / columns) * columns
    rows = math.ceil(cells_per_photo * len(frames) / columns)
    aspect = float(np.clip(np.median([frame.size[0] / frame.size[1] for frame in frames]), 0.25, 2))
    figure = Figure(figsize=(2.4 * columns + 0.6, (2.4 * aspect + 0.3) * rows), layout="constrained")
    cells = figure.subplots(rows, columns, squeeze=False, subplot_kw={"frame_on": False, "xticks": [], "yticks": []})
    axes = cells.ravel()[: cells_per_photo * len(frames)].reshape(len(frames), -1)[:, : len(titles)]
    for frame, row in zip(frames, axes, strict=True):
        height, width = frame.size
        for axis, title in zip(row, titles, strict=True):
            axis.imshow(frame.photo, extent=(0, width, height, 0))
            axis.set(xlim=(0, width), ylim=(height, 0), autoscale_on=False)
            axis.set_title(title or frame.name[-32:], fontsize=8)
    return figure, axes


def _draw_map(axis: Any, values: Tensor, frame: Frame, **style: Any) -> Any:
    height, width = frame.extent
    return axis.imshow(values.numpy(), extent=(0, width, height, 0), interpolation="nearest", **style)


@dataclass(repr=False)
class Maps(Drawable):
    """Values over each image's grid of patches. The grid covers the whole image as it was given.

    Attributes:
        maps: Attention is (images, heads, rows, columns), and similarity (images, rows, columns).
        frames: Each image's `name`, its own `size`, and a small `photo`.
        points: The (x, y) of the query patch, by the image's index.
    """

    maps: Tensor
    frames: list[Frame]
    title: str
    points: Mapping[int, Sequence[float]] = field(default_factory=dict)

    def figure(self, heads: bool | None = None) -> "Figure":
        """Draw the mean over heads, and with `heads` each head too. By default that is done for a single image."""
        is_attention = self.maps.ndim == 4
        maps = self.maps if is_attention else self.maps[:, None]
        panels = maps.mean(1, keepdim=True)
        titles = ["", self.title]
        if heads is None:
            heads = len(maps) == 1
        if heads and maps.shape[1] > 1:
            panels = torch.cat([panels, maps], 1)
            titles += [f"Head {head + 1}" for head in range(maps.shape[1])]
        figure, axes = _photo_panels(self.frames, titles)
        for index, (row, frame, values) in enumerate(zip(axes, self.frames, panels, strict=False)):
            for axis, panel in zip(row[1:], values, strict=True):
                shown = panel / panel.max().clamp_min(1e-30) if is_attention else panel
                image = _draw_map(axis, shown, frame, cmap="inferno", alpha=0.75, vmin=0, vmax=1)
            if index in self.points:
                for axis in row:
                    axis.plot(*self.points[index], marker="+", color="cyan", markersize=10)
        label = "Share of the panel's peak" if is_attention else "Cosine"
        figure.colorbar(image, ax=figure.axes, label=label, shrink=0.8, aspect=30)
        return figure

    def __repr__(self) -> str:
        return f"Maps({self.title!r}, shape={tuple(self.maps.shape)})"


@dataclass(repr=False)
class Colors(Drawable):
    """The three leading components of patch features. A colour means the same in every image.

    Attributes:
        colors: (images, rows, columns, 3), from 0 to 1.
        foreground: (images, rows, columns). All true unless the background was masked.
    """

    colors: Tensor
    foreground: Tensor
    frames: list[Frame]

    def figure(self) -> "Figure":
        figure, axes = _photo_panels(self.frames, ["", "PCA"])
        for row, frame, colors in zip(axes, self.frames, self.colors, strict=False):
            _draw_map(row[1], colors, frame)
        return figure

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.colors.numpy(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Colors(shape={tuple(self.colors.shape)})"
