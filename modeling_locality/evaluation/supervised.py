"""Scoring a classifier or segmenter with its own head."""

import dataclasses
from typing import Any

from ..conversion.converter import load_task_model
from ..conversion.imported import label_names
from ..conversion.preprocessing import at_size, scaling_processor
from ..conversion.pretrained import ModelSource
from ..data.collation import checked_size
from ..data.cutmix import CutMixCollator
from ..data.loading import load_labelled
from ..data.masks import MaskFormat
from ..data.options import DataOptions, MaskOptions
from ..errors import UserError
from ..inference.devices import choose_device, evaluating, precision
from ..inference.iteration import batched, progress
from ..inference.scoring import ClassificationScorer, Scorer, SegmentationScorer
from .options import EvaluationOptions


def score_model(
    source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions
) -> dict[str, Any]:
    model, processor = load_task_model(source)
    model.to(choose_device(options.device))
    names = label_names(model.config)
    scorer: Scorer
    if hasattr(model, "classifier"):
        if masks != MaskOptions():
            raise UserError("Mask options do not apply to a classifier.")
        loaded = load_labelled(data, with_train=False, known_classes=names)
        if options.input_size:
            processor = at_size(processor, checked_size("input_size", options.input_size))
        collate, scorer = CutMixCollator(len(names), image_processor=processor).evaluation_batch, ClassificationScorer()
        batches: Any = map(collate, batched(progress(loaded.rows["eval"], "Scoring"), options.batch_size))
        details: dict[str, Any] = {"protocol": "accuracy"}
    else:
        known = MaskFormat(**processor.mask_options) if processor.mask_options else None
        if known is None and masks == MaskOptions() and model.config.semantic_loss_ignore_index >= 0:
            masks = MaskOptions(
                ignore_index=None if (index := model.config.semantic_loss_ignore_index) == 255 else index
            )
        loaded = load_labelled(data, masks, with_train=False, known_classes=names, known_format=known)
        assert loaded.mask_format is not None
        if options.input_size:
            processor = scaling_processor(options.input_size, processor, tile_size=processor.tile_size)
        processor.mask_options = dataclasses.asdict(loaded.mask_format)
        tile_size = checked_size("tile_size", options.tile_size) if options.tile_size else None
        scorer = SegmentationScorer(processor, len(names), tile_size)
        batches = batched(progress(loaded.rows["eval"], "Scoring"), 1)
        details = {"protocol": "mean_iou", "class_names": names, "tile_size": tile_size, **mask_protocol(processor)}
    with evaluating(model), precision(model, options.bf16):
        for batch in batches:
            scorer.add(model, batch)
    return scorer.compute() | {"split": loaded.eval_name} | details


def mask_protocol(processor: Any) -> dict[str, Any]:
    """What must be known to compare one segmentation score with another."""
    return {
        "scored_at": "each mask's own size, from one confusion matrix",
        "input_size": dict(processor.size) if processor.do_resize else "each photo's own size",
        "mask_format": processor.mask_options,
    }
