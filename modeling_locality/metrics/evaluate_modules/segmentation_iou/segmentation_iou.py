"""`evaluate.load(metric_path("segmentation_iou"))` copies this file to its cache, so its imports are absolute."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from modeling_locality.core.errors import UserError
from modeling_locality.metrics.iou import ConfusionMatrix


def _as_tensor(mask: Any) -> torch.Tensor:
    if isinstance(mask, torch.Tensor):
        return mask.cpu().long()
    return torch.from_numpy(np.asarray(mask).astype(np.int64))


class SegmentationIoU(evaluate.Metric):
    """Computes mean IoU, per-class IoU and pixel accuracy. Only counts of (truth, prediction) pairs are stored."""

    _settings: dict[str, Any] = {}

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="Give class maps as `predictions` and `references`, `num_labels` and `ignore_index`.",
            features=datasets.Features({"pairs": datasets.Value("string")}),
        )

    def add_batch(self, *, predictions: Sequence[Any], references: Sequence[Any], **settings: Any) -> None:
        """Add (height, width) maps of any sizes. `num_labels` and `ignore_index` may come here or in `compute`."""
        if len(predictions) != len(references):
            raise UserError(f"Got {len(predictions)} predictions for {len(references)} masks.")
        self._settings = self._settings | settings
        rows = []
        for prediction, truth in zip(map(_as_tensor, predictions), map(_as_tensor, references), strict=True):
            if prediction.shape != truth.shape:
                raise UserError(f"A prediction is {tuple(prediction.shape)} but its mask is {tuple(truth.shape)}.")
            # Each pair is packed into one integer, because `unique` is much faster on numbers than on rows.
            pairs, counts = (truth * 2**32 + prediction + 2**31).unique(return_counts=True)
            rows.append(json.dumps([(pairs >> 32).tolist(), (pairs % 2**32 - 2**31).tolist(), counts.tolist()]))
        super().add_batch(pairs=rows)

    def add(self, *, prediction: Any, reference: Any, **settings: Any) -> None:
        """Add one pair of maps."""
        self.add_batch(predictions=[prediction], references=[reference], **settings)

    def compute(self, *, predictions: Any = None, references: Any = None, **settings: Any) -> dict[str, Any] | None:
        """Return the scores. A class in neither masks nor predictions has the IoU None, and the mean leaves it out."""
        if predictions is not None:
            self.add_batch(predictions=predictions, references=references)
        settings = self._settings | settings
        self._settings = {}
        return super().compute(**settings)

    def _compute(self, pairs: list[str], num_labels: int = 0, ignore_index: int | None = 255) -> dict[str, Any]:
        if not num_labels:
            raise UserError("Give `num_labels` to `compute`.")
        matrix = ConfusionMatrix(num_labels, ignore_index)
        for row in pairs:
            truth, prediction, counts = map(torch.tensor, json.loads(row))
            matrix.add_pairs(prediction.long(), truth.long(), counts)
        return matrix.compute()
