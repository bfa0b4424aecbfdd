"""Applies a classifier's head to each patch token of a few collages, for the report."""

import numpy as np
import torch
from PIL import Image

from ...analysis.features.patches import PatchHook
from ...analysis.protocols.collage import labelled_batches, make_collages
from ...backbones.exported import ExportedModel
from ...backbones.hooks import HookedModel
from ...backbones.loading import ModelSource, open_backbone
from ...backbones.spec import label_names
from ...data.rows import ImageRows, Rows, sample_of
from ...metrics.image_log import THUMBNAIL_SIDE
from ...metrics.review import Collage
from ...models import LocalityImageProcessor
from ...transforms.crops import resize_mask
from ...transforms.processors import as_photo

NUM_COLLAGES = 3


@torch.no_grad()
def classify_patches(source: ModelSource, processor: LocalityImageProcessor, rows: Rows) -> list[Collage]:
    """Return collages of some `rows`. There are none of a stream or an export, or if the head cannot read a token."""
    if isinstance(source, ExportedModel) or not isinstance(rows, ImageRows) or len(rows) < 4:
        return []
    pretrained, backbone = open_backbone(source, processor, device="cpu")
    model = pretrained.model
    num_jumbo_tokens = getattr(model.config, "num_jumbo_tokens", 0)
    if model.config.pooling not in ("cls", "mean", "prr") or num_jumbo_tokens:
        return []
    sample = sample_of(rows, 4 * NUM_COLLAGES)
    assert isinstance(sample, ImageRows)
    names = label_names(model.config)
    hook = PatchHook(backbone)
    hooked = HookedModel(backbone, [hook])
    collages = []
    for images in labelled_batches(sample, pretrained.batch_processor(), 4):
        pixel_values, [truth] = make_collages(images, backbone)
        hooked(pixel_values)
        predicted = model.classifier(backbone.final_norm(hook.last[0])).argmax(-1).cpu()
        share_right = float((resize_mask(predicted, truth.shape) == truth).float().mean())
        classes, true_indices = truth.unique(return_inverse=True)
        shown = torch.full_like(predicted, -1)
        for index, class_id in enumerate(classes):
            shown[predicted == class_id] = index
        size = [round(side * THUMBNAIL_SIDE / max(truth.shape)) for side in truth.shape]
        photo = Image.fromarray(as_photo(pixel_values[0], pretrained.processor)).resize((size[1], size[0]))
        masks = [resize_mask(mask, size).numpy() for mask in (true_indices, shown)]
        collages.append(
            Collage(np.array(photo), masks, [names[class_id] for class_id in classes.tolist()], share_right)
        )
    return collages
