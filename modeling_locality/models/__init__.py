"""Configs, models and the image processor, registered with the Auto classes.

The other files here are copied into every saved checkpoint as remote code. They must stay flat siblings, joined by
`from .name import X`, and import only torch, torchvision, transformers and what those require.
"""

import transformers

from .block import move_peaks_to_register
from .configuration_base import LocalityConfig, as_pair
from .configuration_locality_swin import LocalitySwinConfig
from .configuration_locality_vit import LocalityViTConfig
from .embeddings import resize_position_table
from .gaussian_bias import Gaussian, GaussianBias
from .image_processing_locality import LocalityImageProcessor
from .losses import IGNORE, classification_loss, cross_entropy, share_of_step
from .modeling_base import HEAD_PREFIXES, BackboneModel, ClassificationModel, SegmentationModel
from .modeling_locality_swin import (
    LocalitySwinBackbone,
    LocalitySwinForImageClassification,
    LocalitySwinForSemanticSegmentation,
    LocalitySwinModel,
)
from .modeling_locality_vit import (
    LocalityViTBackbone,
    LocalityViTForImageClassification,
    LocalityViTForSemanticSegmentation,
    LocalityViTModel,
)
from .pooling import JOINING_POOLINGS
from .readout import read_out
from .requirements import MIN_TRANSFORMERS
from .segmentation_heads import resize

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
    "move_peaks_to_register",
    "read_out",
    "resize",
    "resize_position_table",
    "share_of_step",
]


class _NoVideoProcessor:
    """Pipelines try to load a video processor, and without a local class they ask whether to run remote code."""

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


MODEL_TYPES = (LocalityViTConfig.model_type, LocalitySwinConfig.model_type)
_register(LocalitySwinConfig)
_register(LocalityViTConfig)
