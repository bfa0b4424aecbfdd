# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Configs, models and the image processor, registered with the Auto classes.

Start with `gaussian_bias.py`, `prr.py` and `registers.py`, which `modeling_locality_vit.py` puts together. The files
here are copied into saved checkpoints as remote code, so they import only each other, torch, torchvision, transformers
and what those require.
"""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES

from .configuration_base import MIN_TRANSFORMERS, LocalityConfig, as_pair
from .configuration_locality_swin import LocalitySwinConfig
from .configuration_locality_vit import LocalityViTConfig
from .gaussian_attention import gaussian_attention
from .gaussian_bias import Gaussian, GaussianBias
from .heads import read_out, resize
from .image_processing_locality import LocalityImageProcessor
from .losses import IGNORE, classification_loss, cross_entropy, share_of_step
from .modeling_base import HEAD_PREFIXES
from .modeling_locality_swin import (
    LocalitySwinBackbone,
    LocalitySwinForImageClassification,
    LocalitySwinForSemanticSegmentation,
    LocalitySwinModel,
)
from .modeling_locality_vit import (
    JOINING_POOLINGS,
    LocalityViTBackbone,
    LocalityViTForImageClassification,
    LocalityViTForSemanticSegmentation,
    LocalityViTModel,
)
from .modeling_tasks import BackboneModel, ClassificationModel, HeatmapOutput, SegmentationModel
from .positions import resize_position_table
from .prr import prr_pool
from .registers import move_peaks_to_register

__all__ = [
    "HEAD_PREFIXES",
    "IGNORE",
    "JOINING_POOLINGS",
    "MIN_TRANSFORMERS",
    "MODEL_TYPES",
    "BackboneModel",
    "ClassificationModel",
    "Gaussian",
    "GaussianBias",
    "HeatmapOutput",
    "LocalityConfig",
    "LocalityImageProcessor",
    "LocalitySwinBackbone",
    "LocalitySwinConfig",
    "LocalitySwinForImageClassification",
    "LocalitySwinForSemanticSegmentation",
    "LocalitySwinModel",
    "LocalityViTBackbone",
    "LocalityViTConfig",
    "LocalityViTForImageClassification",
    "LocalityViTForSemanticSegmentation",
    "LocalityViTModel",
    "SegmentationModel",
    "as_pair",
    "classification_loss",
    "cross_entropy",
    "gaussian_attention",
    "move_peaks_to_register",
    "prr_pool",
    "read_out",
    "resize",
    "resize_position_table",
    "share_of_step",
]


class _NoVideoProcessor:
    """Stops pipelines from asking whether to run remote code, which they do if no video processor is registered."""

    @classmethod
    def from_pretrained(cls, *args: object, **kwargs: object) -> None:
        raise ValueError("Locality models have no video processor.")

    from_dict = from_pretrained


def _register(config: type[transformers.PreTrainedConfig]) -> None:
    transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
    transformers.AutoImageProcessor.register(
        config, image_processor_classes={"torchvision": LocalityImageProcessor}, exist_ok=True
    )
    transformers.AutoVideoProcessor.register(config, _NoVideoProcessor, exist_ok=True)
    for auto_class, name in config.auto_classes.items():
        getattr(transformers, auto_class).register(config, globals()[name], exist_ok=True)
    # The segmentation pipeline overlooks registered classes, and calls any name outside this table unsupported.
    segmenter = config.auto_classes["AutoModelForSemanticSegmentation"]
    MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES[segmenter] = segmenter


MODEL_TYPES = (LocalityViTConfig.model_type, LocalitySwinConfig.model_type)
_register(LocalitySwinConfig)
_register(LocalityViTConfig)
