"""Scores a segmenter, for the Trainer and for `evaluate`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...backbones.spec import label_names
from ...core.devices import to_model
from ...metrics.image_log import THUMBNAIL_SIDE, Thumbnail
from ...metrics.intervals import score_interval
from ...metrics.iou import ConfusionMatrix
from ...metrics.review import Review
from ...metrics.scorer import Scorer
from ...models import IGNORE, LocalityImageProcessor, cross_entropy
from ...models.image_processing_locality import resized_argmax
from ...transforms.collator import RowBatch
from ...transforms.crops import resize, resize_mask
from ...transforms.processors import as_photo
from .tiling import segment


class SegmentationScorer(Scorer):
    """Scores one photo at a time, at the size of its mask."""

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
        self.processor = processor
        self.tile_size = tile_size
        self.average_flips = average_flips
        self.metric = ConfusionMatrix(num_labels, ignored_class)

    def add(self, model: PreTrainedModel, batch: RowBatch) -> None:
        for row in batch:
            mask = row["mask"]
            if "image" in row:
                prediction, _, logits = segment(model, self.processor, row["image"], self.tile_size, self.average_flips)
            else:
                logits = model(pixel_values=to_model(row["pixel_values"][None], model)).logits[0].float()
                prediction = resized_argmax(logits, mask.shape)
            matrix = self.metric.add_image(prediction, mask)
            if matrix.counts.any():
                name = str(row.get("name") or len(self.log.scores))
                scores = matrix.compute()
                thumbnail = partial(self._thumbnail, row, prediction, scores)
                self.log.add(name, scores["mean_iou"], matrix.class_counts(), thumbnail)
            if logits is None:  # a photo that was segmented in tiles has no logits, and so no loss
                self.count(1)
            else:
                labels = resize_mask(mask, logits.shape[1:])[None].long().to(logits.device)
                self.count(1, cross_entropy(logits[None], labels), int((labels != IGNORE).sum()))

    def _thumbnail(self, row: Mapping[str, Any], prediction: Tensor, scores: Mapping[str, Any]) -> Thumbnail:
        size = [max(1, round(side * THUMBNAIL_SIDE / max(prediction.shape))) for side in prediction.shape]
        image = row.get("image")
        if image is None:
            image = torch.from_numpy(as_photo(row["pixel_values"], self.processor)).permute(2, 0, 1)
        photo = resize(image, size).permute(1, 2, 0).contiguous().numpy()
        masks = [resize_mask(mask.cpu(), size).short().numpy() for mask in (row["mask"], prediction)]
        caption = f"mean IoU {scores['mean_iou']:.0%}; {scores['pixel_accuracy']:.0%} of its pixels are right"
        return Thumbnail(caption, photo, masks)

    def compute(self) -> dict[str, Any]:
        return super().compute() | {"mean_iou_interval": score_interval(self.log.counts)}

    def review(self, config: PreTrainedConfig, results: dict[str, Any]) -> Review:
        counts = self.metric.counts
        confusion = Counter({(truth, other): int(counts[truth, other]) for truth, other in counts.nonzero().tolist()})
        return Review(
            results=results,
            score="mean_iou",
            class_names=label_names(config),
            class_title="IoU",
            class_scores=results["per_class_iou"],
            unit="pixels",
            suspect_below=0.5,
            thumbnail_text="Each row shows the photo, its mask and the prediction, from left to right.",
            log=replace(self.log, confusion=confusion),
        )
