"""Accumulates attention distance and token norms over images, for `analyze`, the Trainer and `evaluate`."""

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
# These are the lowest MAD of any head, with and without renormalising, and that head's self and prefix attention.
_LOWEST_MAD = ("min_mad", "min_mad_self_attention", "min_mad_prefix_attention")
_LOWEST_RAW_MAD = ("min_raw_mad", "min_raw_mad_self_attention", "min_raw_mad_prefix_attention")
LOWEST_HEAD_FIGURES = _LOWEST_MAD + _LOWEST_RAW_MAD
LOCALITY_TITLES = {"min_mad": "Lowest MAD", "max_outlier_fraction": "Share of outlier patches"}
LOWEST_HEAD_TITLES = ("min_mad", "on itself", "on prefix", "min_raw_mad", "on itself", "on prefix")

PerImage = dict[str, list[np.ndarray]]  # for each metric and layer, an array of (images, heads or 1)
# Takes slices of images and query tokens, and returns new float32 logits: (images, windows, heads, queries, keys).
LogitSource = Callable[[slice, slice], Tensor]


class LocalityAccumulator:
    """Reduces each layer's output to a few numbers per image and head as soon as it arrives."""

    def __init__(self, rule: OutlierRule | None = None, renormalize: bool = True) -> None:
        self.rule = rule or OutlierRule()
        self.renormalize = renormalize
        # Values go into flat arrays, because thousands of small tensors would fragment the heap.
        self._values: dict[str, dict[int, array]] = defaultdict(lambda: defaultdict(lambda: array("f")))
        self._counts: dict[tuple[str, int], int] = defaultdict(int)

    def _store(self, name: str, layer: int, values: Tensor) -> None:
        self._values[name][layer].frombytes(values.cpu().numpy().tobytes())
        self._counts[name, layer] += len(values)

    @torch.no_grad()
    def add_attention(
        self, layer: int, logits: LogitSource, num_images: int, num_heads: int, layout: TokenLayout
    ) -> None:
        """Measure a layer's attention a few images or queries at a time, so that whole maps are never in memory."""
        num_windows, num_queries = layout.members.shape
        scores_per_query = num_windows * num_heads * (layout.num_prefix + num_queries)
        queries_per_chunk = min(num_queries, max(32, SCORES_PER_CHUNK // scores_per_query))
        images_per_chunk = max(1, SCORES_PER_CHUNK // (scores_per_query * num_queries))
        for image in range(0, num_images, images_per_chunk):
            parts = []
            for query in range(0, num_queries, queries_per_chunk):
                token = layout.num_prefix + query
                chunk = logits(slice(image, image + images_per_chunk), slice(token, token + queries_per_chunk))
                parts.append(attention_sums(chunk, layout, query, self.renormalize))
            means = torch.stack(parts).sum(0) / layout.num_patches
            for name, values in zip(HEAD_METRICS, means.unbind(-1), strict=True):
                self._store(name, layer, values)

    @torch.no_grad()
    def add_tokens(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        for name, values in token_statistics(hidden_states, layout, self.rule).items():
            self._store(name, layer, values)

    def per_image(self) -> PerImage:
        per_image: PerImage = defaultdict(list)
        for name, layers in self._values.items():
            for layer, values in sorted(layers.items()):
                num_images = self._counts[name, layer]
                per_image[name].append(np.array(values).reshape(num_images, len(values) // num_images))
        return dict(per_image)


def late_layers(per_layer: list[T]) -> list[T]:
    """Return the second half of the layers. In the first half, bright patches can be mistaken for outliers."""
    return per_layer[len(per_layer) // 2 :]


def summarize(per_image: PerImage) -> dict[str, Any]:
    """Return each metric's means over images, by `[layer][head]` or `[layer]`. One that was not measured is None."""
    if not per_image:
        raise UserError("There are no images to measure.")
    summary: dict[str, Any] = {"num_images": len(next(iter(per_image.values()))[0])}
    for name in (*HEAD_METRICS, "prefix_norms"):
        summary[name] = [layer.mean(0, dtype=np.float64).tolist() for layer in per_image.get(name, [])] or None
    for name in LAYER_METRICS:
        summary[name] = [layer.mean(0, dtype=np.float64).item() for layer in per_image.get(name, [])] or None
    summary |= dict.fromkeys([*LOWEST_HEAD_FIGURES, "max_outlier_fraction"])
    if summary["mad"]:
        for metric in ("mad", "raw_mad"):
            values = np.concatenate(summary[metric])
            summary[f"min_{metric}"] = float(values.min())
            for name in ("self_attention", "prefix_attention"):
                summary[f"min_{metric}_{name}"] = float(np.concatenate(summary[name])[values.argmin()])
    if summary["outlier_fraction"]:
        summary["max_outlier_fraction"] = max(late_layers(summary["outlier_fraction"]))
        summary["cls_patch_cosine"] = summary["cls_patch_cosine"] or [None] * len(summary["outlier_fraction"])
    return summary
