"""`evaluate.load(metric_path("attention_locality"))` copies this file to its cache, so its imports are absolute."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from modeling_locality.core.errors import UserError
from modeling_locality.metrics.attention_distance import logits_of
from modeling_locality.metrics.layout import TokenLayout
from modeling_locality.metrics.locality_accumulator import LocalityAccumulator, summarize
from modeling_locality.metrics.tokens import OutlierRule
from modeling_locality.models import as_pair


class AttentionLocality(evaluate.Metric):
    """Computes mean attention distance, entropy and outlier tokens. It stores a few numbers per image and head."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="Give `add_batch` a model's `attentions` and `hidden_states`, and its token layout.",
            features=datasets.Features({"statistics": datasets.Value("string")}),
        )

    def add_batch(
        self,
        *,
        attentions: Sequence[Any],
        hidden_states: Sequence[Any] | None = None,
        grid: int | Sequence[int],
        num_prefix_tokens: int,
        patch_size: int | Sequence[int],
        renormalize: bool = True,
        outlier_ratio: float = 3.0,
        outlier_threshold: float | None = None,
    ) -> None:
        """Add the tuples that a model returns. `hidden_states[0]` is the embedding, and is skipped."""
        if attentions is None or not len(attentions):
            raise UserError('`attentions` is empty. Load the model with `attn_implementation="eager"`.')
        if hidden_states is not None and len(hidden_states) != len(attentions) + 1:
            raise UserError(f"Expected {len(attentions) + 1} hidden states, the embedding and one per layer.")
        has_cls = num_prefix_tokens > 0
        layout = TokenLayout(as_pair(grid), as_pair(patch_size), num_prefix=num_prefix_tokens, has_cls=has_cls)
        accumulator = LocalityAccumulator(OutlierRule(outlier_ratio, outlier_threshold), renormalize)
        for layer, given in enumerate(attentions):
            maps = torch.as_tensor(given)
            if maps.ndim != 4:
                raise UserError(f"Each layer's attention must be (batch, heads, tokens, tokens); got {maps.shape}.")
            layout.require_tokens(maps.shape[-1])

            def logits(images: slice, queries: slice, maps: torch.Tensor = maps) -> torch.Tensor:
                return logits_of(maps[images, None, :, queries])

            accumulator.add_attention(layer, logits, len(maps), maps.shape[1], layout)
            if hidden_states is not None:
                accumulator.add_tokens(layer, torch.as_tensor(hidden_states[layer + 1]), layout)
        settings = {"renormalize": renormalize, "outlier_ratio": outlier_ratio, "outlier_threshold": outlier_threshold}
        setup = {"grid": layout.grid, "num_prefix_tokens": num_prefix_tokens, "settings": settings}
        super().add_batch(statistics=[json.dumps([setup, accumulator.per_image()], default=np.ndarray.tolist)])

    def compute(self, **kwargs: Any) -> dict[str, Any] | None:
        """Return the means over all the images that were added, with the keys of `metrics.json`."""
        if kwargs:
            self.add_batch(**kwargs)
        return super().compute()

    def _compute(self, statistics: Sequence[str]) -> dict[str, Any]:
        setups, batches = zip(*map(json.loads, statistics), strict=True)
        for setup, batch in zip(setups, batches, strict=True):
            if setup != setups[0] or batch.keys() != batches[0].keys():
                raise UserError("All batches must have the same grid, prefix tokens, inputs and settings.")
        per_image = {}
        for name in batches[0]:
            values_by_batch = [batch[name] for batch in batches]
            per_image[name] = [np.concatenate(layer) for layer in zip(*values_by_batch, strict=True)]
        return summarize(per_image) | setups[0]
