"""`evaluate.load(metric_path("attention_locality"))` copies this file to its cache, so its imports are absolute."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from modeling_locality.core.errors import UserError, suggest
from modeling_locality.metrics.attention_distance import logits_of
from modeling_locality.metrics.layout import TokenLayout
from modeling_locality.metrics.locality_accumulator import LocalityAccumulator, summarize
from modeling_locality.metrics.tokens import OutlierRule
from modeling_locality.models import as_pair

_DEFAULTS = {"renormalize": True, "outlier_ratio": 3.0, "outlier_threshold": None}
# `evaluate.combine` hands each metric the inputs that are named here. Only `attentions` stores anything.
_INPUTS = ("attentions", "hidden_states", "grid", "num_prefix_tokens", "patch_size")


def _as_batch(layers: Sequence[Any] | None, ndim: int) -> Any:
    """Give each layer's tensor a batch axis, unless it has one."""
    if layers is None:
        return None
    return [tensor if tensor.ndim == ndim else tensor[None] for tensor in map(torch.as_tensor, layers)]


class AttentionLocality(evaluate.Metric):
    """Computes mean attention distance, entropy and outlier tokens. It stores a few numbers per image and head.

    `renormalize`, `outlier_ratio` and `outlier_threshold` are as in `analyze`. Give them to `evaluate.load`, or along
    with the attentions.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._settings = {name: kwargs.pop(name, default) for name, default in _DEFAULTS.items()}
        super().__init__(*args, **kwargs)

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="Give `add_batch` a model's `attentions` and `hidden_states`, and its token layout.",
            features=datasets.Features({name: datasets.Value("string") for name in _INPUTS}),
        )

    def add_batch(
        self,
        *,
        attentions: Sequence[Any],
        hidden_states: Sequence[Any] | None = None,
        grid: int | Sequence[int],
        num_prefix_tokens: int,
        patch_size: int | Sequence[int],
        **settings: Any,
    ) -> None:
        """Add the tuples that a model returns. `hidden_states[0]` is the embedding, and is skipped."""
        for name in settings.keys() - _DEFAULTS.keys():
            raise UserError(f"`attention_locality` has no setting `{name}`.{suggest(name, _DEFAULTS)}")
        settings = self._settings | settings
        if attentions is None or not len(attentions):
            raise UserError('`attentions` is empty. Load the model with `attn_implementation="eager"`.')
        if hidden_states is not None and len(hidden_states) != len(attentions) + 1:
            raise UserError(f"Expected {len(attentions) + 1} hidden states, the embedding and one per layer.")
        has_cls = num_prefix_tokens > 0
        layout = TokenLayout(as_pair(grid), as_pair(patch_size), num_prefix=num_prefix_tokens, has_cls=has_cls)
        rule = OutlierRule(settings["outlier_ratio"], settings["outlier_threshold"])
        accumulator = LocalityAccumulator(rule, settings["renormalize"])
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
        setup = {"grid": layout.grid, "num_prefix_tokens": num_prefix_tokens, "settings": settings}
        statistics = json.dumps([setup, accumulator.per_image()], default=np.ndarray.tolist)
        super().add_batch(**{name: [""] for name in _INPUTS} | {"attentions": [statistics]})

    def add(self, *, attentions: Sequence[Any], hidden_states: Sequence[Any] | None = None, **layout: Any) -> None:
        """Add one image's (heads, tokens, tokens) attention and (tokens, width) states for each layer."""
        self.add_batch(attentions=_as_batch(attentions, 4), hidden_states=_as_batch(hidden_states, 3), **layout)

    def compute(self, **kwargs: Any) -> dict[str, Any] | None:
        """Return the means over all the images that were added, with the keys of `metrics.json`."""
        if "references" in kwargs:  # `evaluate.combine` also passes the arguments of the other metrics
            kwargs = {name: value for name, value in kwargs.items() if name in (*_INPUTS, *_DEFAULTS)}
        if kwargs and "attentions" not in kwargs:
            raise UserError(f"Give {', '.join(kwargs)} along with `attentions`. Settings may go to `evaluate.load`.")
        if kwargs:
            self.add_batch(**kwargs)
        return super().compute()

    def _compute(self, attentions: Sequence[str], **_: Sequence[str]) -> dict[str, Any]:
        setups, batches = zip(*map(json.loads, attentions), strict=True)
        for setup, batch in zip(setups, batches, strict=True):
            if setup != setups[0] or batch.keys() != batches[0].keys():
                raise UserError("All batches must have the same grid, prefix tokens, inputs and settings.")
        per_image = {}
        for name in batches[0]:
            values_by_batch = [batch[name] for batch in batches]
            per_image[name] = [np.concatenate(layer) for layer in zip(*values_by_batch, strict=True)]
        return summarize(per_image) | setups[0]
