"""Watchers that keep what the report shows. What they keep does not grow with the number of images."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones.hooks import AttentionCall, Hook
from ..data.inputs import Batch
from ..features.attention import locate_patch, spread
from ..metrics.layout import TokenLayout
from ..metrics.locality_accumulator import LocalityAccumulator
from ..metrics.tokens import OutlierRule, token_norms
from ..models import LocalityImageProcessor
from ..models.gaussian_bias import Gaussian
from ..transforms.processors import as_photo, seen_share

NORM_EDGES = np.logspace(-3, 6, 9 * 24 + 1)


class MetricsHook(Hook):
    def __init__(self, accumulator: LocalityAccumulator) -> None:
        self.accumulator = accumulator

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        self.accumulator.add_attention(layer, call.logits, call.num_images, call.query.shape[1], call.layout)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        self.accumulator.add_tokens(layer, hidden_states, layout)


class NormHook(Hook):
    """By layer: a histogram of patch norms over `NORM_EDGES`, and how often each grid place holds an outlier."""

    def __init__(self, rule: OutlierRule) -> None:
        self.rule = rule
        self.histograms: dict[int, Any] = defaultdict(int)
        self.places: dict[int, Any] = defaultdict(int)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        norms = token_norms(hidden_states)[:, layout.num_prefix :].cpu()
        self.histograms[layer] += np.histogram(norms.numpy().clip(NORM_EDGES[0], NORM_EDGES[-1]), NORM_EDGES)[0]
        self.places[layer] += self.rule(norms).sum(0).view(layout.grid).numpy()


@dataclass
class Sample:
    """One photo as the model saw it, and its (rows, columns) maps by layer. Attention is averaged over heads."""

    name: str
    photo: np.ndarray
    seen_share: tuple[float, float]  # of the whole photo's height and width, around its centre
    cls_attention: dict[int, np.ndarray] = field(default_factory=dict)
    patch_attention: dict[int, np.ndarray] = field(default_factory=dict)
    norms: dict[int, np.ndarray] = field(default_factory=dict)


def centre_patch(layout: TokenLayout) -> tuple[int, int]:
    return layout.grid[0] // 2, layout.grid[1] // 2


class SampleHook(Hook):
    def __init__(self, count: int) -> None:
        self.count = count
        self.samples: list[Sample] = []
        self._current: list[Sample] = []

    def start(self, batch: Batch, processor: LocalityImageProcessor | None) -> None:
        """Undo the normalisation of the input itself, so that the maps line up with the photo whatever was cropped."""
        wanted = batch.pixel_values[: self.count - len(self.samples)]
        self._current = [
            Sample(name, as_photo(image, processor), seen_share(processor, size) if size and processor else (1, 1))
            for name, image, size in zip(batch.names, wanted, batch.sizes, strict=False)
        ]
        self.samples += self._current

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        if not self._current:
            return
        layout = call.layout
        window, centre = locate_patch(layout, *centre_patch(layout))

        def maps(token: int) -> Tensor:
            logits = call.logits(slice(len(self._current)), slice(token, token + 1))[:, window, :, 0]
            return spread(logits.softmax(-1).mean(1).cpu(), layout, window)

        for sample, values in zip(self._current, maps(centre), strict=True):
            sample.patch_attention[layer] = values.numpy()
        for sample, values in zip(self._current, maps(0) if layout.has_cls else (), strict=False):
            sample.cls_attention[layer] = values.numpy()

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        for sample, states in zip(self._current, hidden_states, strict=False):
            sample.norms[layer] = token_norms(states[layout.num_prefix :]).view(layout.grid).cpu().numpy()


class GaussianHook:
    """By layer and head, the mean width (standard deviation, in patches) and strength of the learned Gaussians."""

    def __init__(self) -> None:
        self._sums: dict[int, Any] = defaultdict(int)
        self._counts: dict[int, int] = defaultdict(int)

    @contextmanager
    def attached(self, encoder: nn.Module) -> Iterator[None]:
        modules = [module for module in encoder.modules() if type(module).__name__ == "GaussianBias"]
        with ExitStack() as stack:
            for layer, module in enumerate(modules):
                stack.enter_context(module.register_forward_hook(partial(self._record, layer)))
            yield

    def _record(self, layer: int, module: nn.Module, inputs: tuple, gaussian: Gaussian) -> None:
        patches = len(gaussian.row_offsets) * len(gaussian.column_offsets)
        width = ((-0.5 / gaussian.row_rate).sqrt() + (-0.5 / gaussian.column_rate).sqrt()) / 2
        values = torch.cat([width, gaussian.strength], dim=2)[..., -patches:]
        self._sums[layer] += values.mean(-1).sum(0).cpu().numpy().astype(np.float64)
        self._counts[layer] += len(values)

    def summary(self) -> dict[str, list[list[float]]]:
        means = [self._sums[layer] / self._counts[layer] for layer in sorted(self._sums)]
        names = ("gaussian_width", "gaussian_strength") if means else ()
        return {name: [mean[:, index].tolist() for mean in means] for index, name in enumerate(names)}
