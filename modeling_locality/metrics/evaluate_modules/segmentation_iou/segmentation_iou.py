"""`evaluate.load(metric_path("segmentation_iou"))` copies this file to its cache, so its imports are absolute."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from modeling_locality.core.errors import UserError, suggest
from modeling_locality.metrics.iou import ConfusionMatrix


def _as_tensor(mask: Any) -> torch.Tensor:
    if isinstance(mask, torch.Tensor):
        return mask.cpu().long()
    return torch.from_numpy(np.asarray(mask).astype(np.int64))


class SegmentationIoU(evaluate.Metric):
    """Computes mean IoU, per-class IoU and pixel accuracy. Only counts of (truth, prediction) pairs are stored.

    Give `num_labels` and `ignore_index` to `evaluate.load`, to `add_batch` or to `compute`.
    """

    def __init__(self, *args: Any, num_labels: int = 0, ignore_index: int | None = 255, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._defaults = {"num_labels": num_labels, "ignore_index": ignore_index}
        self._settings = dict(self._defaults)

    def _info(self) -> evaluate.MetricInfo:
        stored = datasets.Value("string")
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="Give class maps as `predictions` and `references`, `num_labels` and `ignore_index`.",
            features=datasets.Features({"predictions": stored, "references": stored}),
        )

    def _take_settings(self, given: dict[str, Any]) -> None:
        """Keep our settings. `evaluate.combine` also passes other metrics', so refuse only those that look meant."""
        for name, value in given.items():
            if name in self._settings:
                self._settings[name] = value
            elif value is not None and value is not False and (name == "label_map" or suggest(name, self._settings)):
                raise UserError(f"`segmentation_iou` takes `num_labels` and `ignore_index`, but no `{name}`.")

    def add_batch(self, *, predictions: Sequence[Any], references: Sequence[Any], **settings: Any) -> None:
        """Add (height, width) maps of any sizes."""
        if len(predictions) != len(references):
            raise UserError(f"Got {len(predictions)} predictions for {len(references)} masks.")
        self._take_settings(settings)
        predicted_rows = []
        true_rows = []
        for prediction, truth in zip(map(_as_tensor, predictions), map(_as_tensor, references), strict=True):
            if prediction.shape != truth.shape:
                raise UserError(f"A prediction is {tuple(prediction.shape)} but its mask is {tuple(truth.shape)}.")
            # Each pair is packed into one integer, because `unique` is much faster on numbers than on rows.
            pairs, counts = (truth * 2**32 + prediction + 2**31).unique(return_counts=True)
            predicted_rows.append(json.dumps((pairs % 2**32 - 2**31).tolist()))
            true_rows.append(json.dumps([(pairs >> 32).tolist(), counts.tolist()]))
        super().add_batch(predictions=predicted_rows, references=true_rows)

    def add(self, *, prediction: Any = None, reference: Any = None, **settings: Any) -> None:
        """Add one pair of maps. `evaluate.combine` names them in the plural."""
        prediction = settings.pop("predictions", prediction)
        reference = settings.pop("references", reference)
        self.add_batch(predictions=[prediction], references=[reference], **settings)

    def compute(self, *, predictions: Any = None, references: Any = None, **settings: Any) -> dict[str, Any] | None:
        """Return the scores. A class in neither masks nor predictions has the IoU None, and the mean leaves it out."""
        self._take_settings(settings)
        if not self._settings["num_labels"]:
            raise UserError("Give `num_labels` to `compute` or to `evaluate.load`.")
        settings = self._settings
        self._settings = dict(self._defaults)
        return super().compute(predictions=predictions, references=references, **settings)

    def _compute(self, predictions: list[str], references: list[str], **settings: Any) -> dict[str, Any]:
        matrix = ConfusionMatrix(**settings)
        for predicted_row, true_row in zip(predictions, references, strict=True):
            truth, counts = map(torch.tensor, json.loads(true_row))
            matrix.add_pairs(torch.tensor(json.loads(predicted_row)).long(), truth.long(), counts)
        return matrix.compute()
