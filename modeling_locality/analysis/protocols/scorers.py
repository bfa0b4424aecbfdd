"""Finds the scorer for a collator's evaluation batches. A task with a collator of its own registers its scorer here."""

from functools import singledispatch

from transformers import PreTrainedModel

from ...data.decoding.masks import MaskFormat
from ...metrics.scorer import Scorer
from ...transforms.collator import TaskCollator
from ...transforms.cutmix_collator import CutMixCollator
from ...transforms.segmentation_collator import SegmentationCollator
from .classification import ClassificationScorer, is_regressor
from .segmentation import SegmentationScorer


@singledispatch
def scorer_for(collator: TaskCollator, model: PreTrainedModel) -> Scorer:
    """Return a new scorer for one evaluation of `model`."""
    raise TypeError(f"No scorer is registered for a {type(collator).__name__}.")


@scorer_for.register
def _for_classes(collator: CutMixCollator, model: PreTrainedModel) -> Scorer:
    return ClassificationScorer(collator.processor)


@scorer_for.register
def _for_masks(collator: SegmentationCollator, model: PreTrainedModel) -> Scorer:
    stored = getattr(collator.processor, "mask_options", None)
    ignored_class = MaskFormat(**stored).ignored_class if stored else None
    if not collator.reduce_labels and collator.ignored_value in range(model.config.num_labels):
        ignored_class = collator.ignored_value
    return SegmentationScorer(collator.processor, model.config.num_labels, ignored_class)


def has_scorer(collator: object, model: PreTrainedModel) -> bool:
    """Say whether our scorers take this model. They take no regressor, and no module without a config."""
    return hasattr(model, "config") and not (isinstance(collator, CutMixCollator) and is_regressor(model.config))
