"""`evaluate.load(metric_path("attention_locality"))`."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from ...core.errors import UserError
from ...models.configuration_base import as_pair
from ..attention_distance import logits_of
from ..layout import TokenLayout
from ..locality_accumulator import LocalityAccumulator, summarize
from ..tokens import OutlierRule


class AttentionLocality(evaluate.Metric):
    """Attention distance, entropy and outlier tokens. Only a few numbers per image and head are stored."""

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
        """Takes tuples as models return them. `hidden_states[0]` is the embedding, and is skipped."""
        if attentions is None or not len(attentions):
            raise UserError('`attentions` is empty. Load the model with `attn_implementation="eager"`.')
        if hidden_states is not None and len(hidden_states) != len(attentions) + 1:
            raise UserError(f"Expected {len(attentions) + 1} hidden states, the embedding and one per layer.")
        layout = TokenLayout(
            grid=as_pair(grid),
            patch_size=as_pair(patch_size),
            num_prefix=num_prefix_tokens,
            has_cls=num_prefix_tokens > 0,
        )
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
        settings = {
            "grid": layout.grid,
            "num_prefix_tokens": num_prefix_tokens,
            "settings": {
                "renormalize": renormalize,
                "outlier_ratio": outlier_ratio,
                "outlier_threshold": outlier_threshold,
            },
        }
        values = {name: [layer.tolist() for layer in layers] for name, layers in accumulator.per_image().items()}
        super().add_batch(statistics=[json.dumps([settings, values])])

    def compute(self, **kwargs: Any) -> dict[str, Any] | None:
        """The means over all images added, with the keys of `metrics.json`."""
        if kwargs:
            self.add_batch(**kwargs)
        return super().compute()

    def _compute(self, statistics: Sequence[str]) -> dict[str, Any]:
        settings, batches = zip(*map(json.loads, statistics), strict=True)
        if any(other != settings[0] for other in settings) or len({tuple(batch) for batch in batches}) > 1:
            raise UserError("All batches must have the same grid, prefix tokens, inputs and settings.")
        per_image = {
            name: [np.concatenate(layer) for layer in zip(*(batch[name] for batch in batches), strict=True)]
            for name in batches[0]
        }
        return summarize(per_image) | settings[0]
