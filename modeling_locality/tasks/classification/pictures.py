"""Puts heat maps beside the photos that a classifier's report shows."""

import numpy as np
import torch
from PIL import Image, ImageOps

from ...backbones.exported import ExportedModel
from ...backbones.loading import ModelSource, load_pretrained
from ...metrics.image_log import Example
from ...metrics.review import Review
from ...models import LocalityImageProcessor
from ...reports.overlays import heatmap_legend, heatmap_overlay
from ...transforms.processors import normalize
from ..task import PredictionOptions
from .evidence import has_heatmaps
from .predictions import predict_labels

_PANEL_SIZE = (240, 160)


def add_heatmaps(review: Review, source: ModelSource, processor: LocalityImageProcessor) -> None:
    """Replace each shown photo by a row: the photo, its label's map, and the predicted class's map if that differs."""
    model = source if isinstance(source, ExportedModel) else load_pretrained(source).model
    log = review.log
    shown = {example.name for example in (*log.worst, *log.typical)}

    def with_maps(example: Example) -> Example:
        if example.name not in shown:
            return example
        photo = example.thumbnail.photo
        panels = [Image.fromarray(photo)]
        if has_heatmaps(model):
            row = {"pixel_values": normalize(torch.from_numpy(photo).permute(2, 0, 1), processor)}
            [prediction] = predict_labels(model, processor, [row], PredictionOptions())
            for class_id in dict.fromkeys(example.thumbnail.classes):
                panels.append(heatmap_overlay(photo, prediction.heatmap(class_id)))
        panels = [ImageOps.expand(ImageOps.contain(panel, _PANEL_SIZE), (0, 0, 6, 0), "white") for panel in panels]
        row_of_panels = np.hstack([np.asarray(panel) for panel in panels])
        return example._replace(thumbnail=example.thumbnail._replace(photo=row_of_panels))

    log.worst = list(map(with_maps, log.worst))
    log.sample = list(map(with_maps, log.sample))
    if has_heatmaps(model):
        review.thumbnail_legend = heatmap_legend()
        review.thumbnail_text = (
            "Each row shows the photo as the model saw it, and the heat map of its label. If the model chose another "
            "class, that one's map follows."
        )
