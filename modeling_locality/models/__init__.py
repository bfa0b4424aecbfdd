"""Configs, models and the image processor, registered with the Auto classes.

The other files here are copied into every saved checkpoint as remote code. They must stay flat siblings, joined by
`from .name import X`, and import only torch, torchvision, transformers and what those require.
"""

import transformers

from .configuration_locality_swin import LocalitySwinConfig
from .configuration_locality_vit import LocalityViTConfig
from .image_processing_locality import LocalityImageProcessor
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

__all__ = [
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
