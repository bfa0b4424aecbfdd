"""Configs, models and the image processor, registered with the Auto classes.

The other files here are copied into saved checkpoints as remote code, so they hold only what a loaded model needs and
import only torch, torchvision, transformers and what those require. `extensions` supplies the rest.
"""

import transformers

from .configuration_locality_swin import LocalitySwinConfig
from .configuration_locality_vit import LocalityViTConfig
from .image_processing_locality import LocalityImageProcessor
from .locality_base import (
    HEAD_PREFIXES,
    IGNORE,
    MIN_TRANSFORMERS,
    BackboneModel,
    ClassificationModel,
    Gaussian,
    GaussianBias,
    LocalityConfig,
    SegmentationModel,
    as_pair,
    classification_loss,
    cross_entropy,
    resize,
    share_of_step,
)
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
    move_peaks_to_register,
    read_out,
    resize_position_table,
)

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


MODEL_TYPES = (LocalityViTConfig.model_type, LocalitySwinConfig.model_type)
_register(LocalitySwinConfig)
_register(LocalityViTConfig)
