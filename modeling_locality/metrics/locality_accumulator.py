"""The one accumulator of locality metrics, for the command line, the Trainer and `evaluate` alike."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UserError
from .attention_distance import HEAD_METRICS, attention_sums
from .layout import TokenLayout
from .tokens import OutlierRule, token_statistics

T = TypeVar("T")

SCORES_PER_CHUNK = 2**19
LAYER_METRICS = ("outlier_fraction", "cls_patch_cosine", "median_patch_norm", "max_patch_norm")
PER_TOKEN_METRICS = (*HEAD_METRICS, "prefix_norms")  # a list per layer, where the others are one number
# The lowest MAD under each convention, and where that head looks if not at other patches.
LOWEST_HEAD_FIGURES = (
    *("min_mad", "min_mad_self_attention", "min_mad_prefix_attention"),
    *("min_raw_mad", "min_raw_mad_self_attention", "min_raw_mad_prefix_attention"),
)
LOCALITY_TITLES = {"min_mad": "Lowest MAD", "max_outlier_fraction": "Share of outlier patches"}
LOWEST_HEAD_TITLES = ("min_mad", "on itself", "on prefix", "min_raw_mad", "on itself", "on prefix")

PerImage = dict[str, list[np.ndarray]]  # metric -> layer -> (images, heads or 1)
# Given slices of images and of query tokens, fresh float32 logits of shape (images, windows, heads, queries, keys).
LogitSource = Callable[[slice, slice], Tensor]


class LocalityAccumulator:
    """Reduces each layer of each batch on arrival, to a few numbers per image and head."""

    def __init__(self, rule: OutlierRule | None = None, renormalize: bool = True) -> None:
        self.rule, self.renormalize = rule or OutlierRule(), renormalize
        # Flat buffers: thousands of small tensors would pin the freed memory of the large ones around them.
        self._values: dict[str, dict[int, array]] = defaultdict(lambda: defaultdict(lambda: array("f")))
        self._counts: dict[tuple[str, int], int] = defaultdict(int)

    def _store(self, name: str, layer: int, values: Tensor) -> None:
        self._values[name][layer].frombytes(values.cpu().numpy().tobytes())
        self._counts[name, layer] += len(values)

    @torch.no_grad()
    def add_attention(
        self, layer: int, logits: LogitSource, num_images: int, num_heads: int, layout: TokenLayout
    ) -> None:
        """Score a few images or queries at a time, so that no batch of attention maps is ever held."""
        windows, queries = layout.members.shape
        per_query = windows * num_heads * (layout.num_prefix + queries)
        rows = min(queries, max(32, SCORES_PER_CHUNK // per_query))
        images = max(1, SCORES_PER_CHUNK // (per_query * queries))
        for first in range(0, num_images, images):
            parts = []
            for start in range(0, queries, rows):
                token = layout.num_prefix + start
                chunk = logits(slice(first, first + images), slice(token, token + rows))
                parts.append(attention_sums(chunk, layout, start, self.renormalize))
            means = torch.stack(parts).sum(0) / layout.num_patches
            for name, values in zip(HEAD_METRICS, means.unbind(-1), strict=True):
                self._store(name, layer, values)

    @torch.no_grad()
    def add_tokens(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        for name, values in token_statistics(hidden_states, layout, self.rule).items():
            self._store(name, layer, values)

    def per_image(self) -> PerImage:
        return {
            name: [
                np.array(values).reshape(self._counts[name, layer], len(values) // self._counts[name, layer])
                for layer, values in sorted(layers.items())
            ]
            for name, layers in self._values.items()
        }


def late_layers(per_layer: list[T]) -> list[T]:
    """The second half of the layers. In the first blocks, bright patches can pass for outliers."""
    return per_layer[len(per_layer) // 2 :]


def _lowest_heads(summary: dict[str, Any]) -> dict[str, float | None]:
    if summary["mad"] is None:
        return dict.fromkeys(LOWEST_HEAD_FIGURES)
    figures: list[float] = []
    for convention in ("mad", "raw_mad"):
        head = np.concatenate(summary[convention]).argmin()
        for name in (convention, "self_attention", "prefix_attention"):
            figures.append(float(np.concatenate(summary[name])[head]))
    return dict(zip(LOWEST_HEAD_FIGURES, figures, strict=True))


def summarize(per_image: PerImage) -> dict[str, Any]:
    """Means over images: `[layer][head]` and `[layer]` lists, and the headline figures. None where not measured."""
    if not per_image:
        raise UserError("There are no images to measure.")
    summary: dict[str, Any] = {"num_images": len(next(iter(per_image.values()))[0])}
    for name in (*PER_TOKEN_METRICS, *LAYER_METRICS):
        means = [values.mean(0, dtype=np.float64).tolist() for values in per_image.get(name, [])]
        summary[name] = (means if name in PER_TOKEN_METRICS else [mean for (mean,) in means]) or None
    summary |= _lowest_heads(summary)
    fractions = summary["outlier_fraction"]
    summary["max_outlier_fraction"] = max(late_layers(fractions)) if fractions else None
    if fractions and summary["cls_patch_cosine"] is None:
        summary["cls_patch_cosine"] = [None] * len(fractions)
    return summary
