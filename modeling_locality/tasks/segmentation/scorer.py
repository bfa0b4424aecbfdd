"""Scoring a segmenter. The Trainer and `evaluate` both use this."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...core.devices import to_model
from ...metrics.iou import ConfusionMatrix
from ...models import LocalityImageProcessor
from ...models.image_processing_locality import resized_argmax
from ...models.losses import IGNORE, cross_entropy
from ...trainer.collator import RowBatch, Scorer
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
    ) -> None:
        super().__init__()
        self.processor, self.tile_size = processor, tile_size
        self.metric = ConfusionMatrix(num_labels, ignored_class)

    def _segment(self, model: PreTrainedModel, row: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        if "image" in row:
            return segment(model, self.processor, row["image"], self.tile_size)
        logits = model(pixel_values=to_model(row["pixel_values"][None], model)).logits[0].float()
        return resized_argmax(logits, row["mask"].shape), logits

    def add(self, model: PreTrainedModel, batch: RowBatch) -> None:
        for row in batch:
            mask = row["mask"]
            prediction, logits = self._segment(model, row)
            self.metric.add(prediction, mask)
            if logits is None:
                self.count(1)
                continue
            labels = F.interpolate(mask[None, None].float(), logits.shape[1:], mode="nearest-exact")
            labels = labels[0].long().to(logits.device)
            self.count(1, cross_entropy(logits[None], labels), int((labels != IGNORE).sum()))
