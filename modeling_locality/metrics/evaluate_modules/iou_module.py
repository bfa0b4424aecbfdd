"""`evaluate.load(metric_path("segmentation_iou"))`."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from ...core.errors import UserError
from ..iou import ConfusionMatrix


def _as_tensor(mask: Any) -> torch.Tensor:
    return mask if isinstance(mask, torch.Tensor) else torch.from_numpy(np.asarray(mask).astype(np.int64))


class SegmentationIoU(evaluate.Metric):
    """Mean IoU, per-class IoU and pixel accuracy. Only counts of (truth, prediction) pairs are stored."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="`predictions` and `references` are class maps. `compute` takes `num_labels` and "
            "`ignore_index`.",
            features=datasets.Features({"pairs": datasets.Value("string")}),
        )

    def add_batch(self, *, predictions: Sequence[Any], references: Sequence[Any], **settings: Any) -> None:
        """Takes (height, width) maps of any sizes. `num_labels` and `ignore_index` may come here or in `compute`."""
        if len(predictions) != len(references):
            raise UserError(f"Got {len(predictions)} predictions for {len(references)} masks.")
        self._settings = getattr(self, "_settings", {}) | settings
        rows = []
        for prediction, truth in zip(map(_as_tensor, predictions), map(_as_tensor, references), strict=True):
            if prediction.shape != truth.shape:
                raise UserError(f"A prediction is {tuple(prediction.shape)} but its mask is {tuple(truth.shape)}.")
            pairs, counts = (truth.cpu().long() * 2**32 + prediction.cpu().long() + 2**31).unique(return_counts=True)
            rows.append(json.dumps([(pairs >> 32).tolist(), (pairs % 2**32 - 2**31).tolist(), counts.tolist()]))
        super().add_batch(pairs=rows)

    def add(self, *, prediction: Any, reference: Any, **settings: Any) -> None:
        """Add one pair of maps."""
        self.add_batch(predictions=[prediction], references=[reference], **settings)

    def compute(self, *, predictions: Any = None, references: Any = None, **settings: Any) -> dict[str, Any] | None:
        """A class absent from both masks and predictions has the IoU None, and is left out of the mean."""
        if predictions is not None:
            self.add_batch(predictions=predictions, references=references)
        settings, self._settings = getattr(self, "_settings", {}) | settings, {}
        return super().compute(**settings)

    def _compute(
        self, pairs: Sequence[str], num_labels: int | None = None, ignore_index: int | None = 255
    ) -> dict[str, Any]:
        if num_labels is None:
            raise UserError("Give `num_labels` to `compute`.")
        matrix = ConfusionMatrix(num_labels, ignore_index)
        for row in pairs:
            truth, prediction, counts = map(torch.tensor, json.loads(row))
            matrix.add(prediction, truth, counts)
        return matrix.compute()
