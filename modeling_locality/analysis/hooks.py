"""The hooks that collect an analysis's metrics and sample maps. They keep only a few numbers per image."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..backbones.hooks import AttentionCall, Hook
from ..data.inputs import Batch
from ..metrics.layout import TokenLayout
from ..metrics.locality_accumulator import LocalityAccumulator
from ..metrics.tokens import token_norms
from ..models import LocalityImageProcessor
from ..transforms.processors import as_photo, seen_share
from .features.attention import locate_patch, to_grid
from .snapshots import snapshot_bytes

NORM_EDGES = np.logspace(-3, 6, 9 * 24 + 1)
NUM_SAMPLES = 3


class MetricsHook(Hook):
    """Feeds the accumulator. For each layer, it also counts patch norms in `NORM_EDGES` and outliers on the grid."""

    def __init__(self, accumulator: LocalityAccumulator) -> None:
        self.accumulator = accumulator
        self.norm_histograms: dict[int, np.ndarray] = {}
        self.outlier_places: dict[int, np.ndarray] = {}

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        self.accumulator.add_attention(layer, call.logits, call.num_images, call.query.shape[1], call.layout)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        self.accumulator.add_tokens(layer, hidden_states, layout)
        norms = token_norms(hidden_states)[:, layout.num_prefix :].cpu()
        histogram, _ = np.histogram(norms.numpy().clip(NORM_EDGES[0], NORM_EDGES[-1]), NORM_EDGES)
        places = self.accumulator.rule(norms).sum(0).view(layout.grid).numpy()
        self.norm_histograms[layer] = histogram + self.norm_histograms.get(layer, 0)
        self.outlier_places[layer] = places + self.outlier_places.get(layer, 0)


@dataclass
class Sample:
    """One photo as the model saw it, and its (rows, columns) maps by layer. Attention is averaged over heads."""

    name: str
    pixel_values: Tensor
    photo: np.ndarray
    seen_share: tuple[float, float]  # The centre crop kept these shares of the photo's height and width.
    cls_attention: dict[int, np.ndarray] = field(default_factory=dict)
    patch_attention: dict[int, np.ndarray] = field(default_factory=dict)
    norms: dict[int, np.ndarray] = field(default_factory=dict)


def centre_patch(layout: TokenLayout) -> tuple[int, int]:
    return layout.grid[0] // 2, layout.grid[1] // 2


class SampleHook(Hook):
    """Keeps the attention maps and patch norms of the first few photos, and each layer's size in the explorer."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.snapshot_bytes: dict[int, int] = {}

    def start(self, batch: Batch, processor: LocalityImageProcessor | None) -> None:
        """Prepare for a batch. Each photo is rebuilt from `pixel_values`, so its maps line up whatever was cropped."""
        self._current = []
        for index, pixels in enumerate(batch.pixel_values[: NUM_SAMPLES - len(self.samples)]):
            size = batch.sizes[index]
            share = seen_share(processor, size) if size and processor else (1, 1)
            self._current.append(Sample(batch.names[index], pixels.clone(), as_photo(pixels, processor), share))
        self.samples += self._current

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        layout = call.layout
        self.snapshot_bytes[layer] = snapshot_bytes(call)

        def attention_map(image: int, window: int, token: int) -> np.ndarray:
            logits = call.logits(slice(image, image + 1), slice(token, token + 1))[0, window, :, 0]
            return to_grid(logits.softmax(-1).mean(0).cpu(), layout, window).numpy()

        for image, sample in enumerate(self._current):
            sample.patch_attention[layer] = attention_map(image, *locate_patch(layout, *centre_patch(layout)))
            if layout.has_cls:
                sample.cls_attention[layer] = attention_map(image, window=0, token=0)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        for sample, states in zip(self._current, hidden_states, strict=False):
            sample.norms[layer] = token_norms(states[layout.num_prefix :]).view(layout.grid).cpu().numpy()


class GaussianHook(Hook):
    """Averages each head's Gaussian bias over the images: its standard deviation in patches, and its strength."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = {}  # (heads, 2) by layer
        self._counts: dict[int, int] = defaultdict(int)

    def on_gaussians(self, layer: int, variances: Tensor, strengths: Tensor) -> None:
        values = torch.stack([variances.sqrt().mean(-1), strengths], dim=2)
        self._sums[layer] = values.mean(-1).sum(0).cpu().double().numpy() + self._sums.get(layer, 0)
        self._counts[layer] += len(values)

    def summary(self, depth: int) -> dict[str, list[list[float]]]:
        """Return the figures by `[layer][head]`, if any layer has the bias. A layer without it has no heads."""
        summary = defaultdict(list)
        for layer in range(depth if self._sums else 0):
            sums = self._sums.get(layer, np.zeros((0, 2)))
            widths, strengths = (sums / self._counts[layer]).T.tolist()
            summary["gaussian_width"].append(widths)
            summary["gaussian_strength"].append(strengths)
        return dict(summary)
