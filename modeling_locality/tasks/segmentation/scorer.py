"""Scoring a segmenter. The Trainer and `evaluate` both use this."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...backbones.spec import label_names
from ...core.devices import to_model
from ...core.storage import Json
from ...metrics.image_log import THUMBNAIL_SIDE
from ...metrics.intervals import score_interval
from ...metrics.iou import ConfusionMatrix
from ...metrics.review import Review
from ...metrics.scorer import Scorer
from ...models import LocalityImageProcessor
from ...models.image_processing_locality import resized_argmax
from ...models.losses import IGNORE, cross_entropy
from ...transforms.collator import RowBatch
from ...transforms.crops import resize, resize_mask
from ...transforms.processors import as_photo
from .tiling import segment


class SegmentationScorer(Scorer):
    """Takes rows one by one, and scores each at its mask's own size."""

    metric: ConfusionMatrix

    def __init__(
        self,
        processor: LocalityImageProcessor,
        num_labels: int,
        ignored_class: int | None = None,
        tile_size: Sequence[int] | None = None,
        average_flips: bool = False,
    ) -> None:
        super().__init__()
        self.processor, self.tile_size, self.average_flips = processor, tile_size, average_flips
        self.metric = ConfusionMatrix(num_labels, ignored_class)

    def _segment(self, model: PreTrainedModel, row: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        if "image" in row:
            return segment(model, self.processor, row["image"], self.tile_size, self.average_flips)
        logits = model(pixel_values=to_model(row["pixel_values"][None], model)).logits[0].float()
        return resized_argmax(logits, row["mask"].shape), logits

    def add(self, model: PreTrainedModel, batch: RowBatch) -> None:
        for row in batch:
            mask = row["mask"]
            prediction, logits = self._segment(model, row)
            self._log(row, prediction, self.metric.add_image(prediction, mask))
            if logits is None:
                self.count(1)
                continue
            labels = resize_mask(mask, logits.shape[1:])[None].long().to(logits.device)
            self.count(1, cross_entropy(logits[None], labels), int((labels != IGNORE).sum()))

    def _log(self, row: Mapping[str, Any], prediction: Tensor, matrix: ConfusionMatrix) -> None:
        if not matrix.counts.any():
            return
        name, accuracy = str(row.get("name") or len(self.log.scores)), matrix.compute()["pixel_accuracy"]
        self.log.add(name, accuracy, matrix.class_counts(), lambda: self._example(row, prediction))

    def _example(self, row: Mapping[str, Any], prediction: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size = [max(1, round(side * THUMBNAIL_SIDE / max(prediction.shape))) for side in prediction.shape]
        image = row.get("image")
        if image is None:
            image = torch.from_numpy(as_photo(row["pixel_values"], self.processor)).permute(2, 0, 1)
        truth, predicted = (resize_mask(mask.cpu(), size).short().numpy() for mask in (row["mask"], prediction))
        return resize(image, size).permute(1, 2, 0).contiguous().numpy(), truth, predicted

    def compute(self) -> Json:
        return super().compute() | {"mean_iou_interval": score_interval(self.log.counts)}

    def review(self, config: PreTrainedConfig, results: Json) -> Review:
        counts = self.metric.counts
        confusion = Counter({(truth, other): int(counts[truth, other]) for truth, other in counts.nonzero().tolist()})
        return Review(
            results=results,
            score="mean_iou",
            class_names=label_names(config),
            class_title="IoU",
            class_scores=results["per_class_iou"],
            unit="pixels",
            suspect_below=0.6,
            log=replace(self.log, confusion=confusion),
        )
