"""See where a vision transformer looks, and make it look locally.

Importing the package registers its models with transformers' Auto classes. Only the names in `__all__` are public.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

# `python -m modeling_locality` is the command line, which sets up OpenMP before torch loads. Python imports this file
# before `__main__.py`, and `sys.argv[0]` is "-m" until then.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == __name__:
    from locality_command import openmp_settings

    os.environ.update(openmp_settings())

from .backbones import gaussian_flash as _  # noqa: F401 (it registers the attention implementation)
from .models import (
    GaussianBias,
    LocalityImageProcessor,
    LocalitySwinBackbone,
    LocalitySwinConfig,
    LocalitySwinForImageClassification,
    LocalitySwinForSemanticSegmentation,
    LocalitySwinModel,
    LocalityViTBackbone,
    LocalityViTConfig,
    LocalityViTForImageClassification,
    LocalityViTForSemanticSegmentation,
    LocalityViTModel,
    gaussian_attention,
    prr_pool,
)

if TYPE_CHECKING:
    from .commands.analyze import analyze
    from .commands.check import check
    from .commands.convert import add_test_time_registers, convert
    from .commands.evaluate import evaluate
    from .commands.export import export
    from .commands.features import attention_maps, extract_features, gaussian_parameters
    from .commands.predict import predict
    from .commands.push import push
    from .commands.study import study
    from .commands.suggest import suggest
    from .commands.train import train
    from .core.errors import UserError
    from .metrics import metric_path
    from .training.locality_callback import LocalityCallback
    from .training.trainer import LocalityTrainer
    from .transforms.cutmix_collator import CutMixCollator
    from .transforms.image_files import read_image
    from .transforms.segmentation_collator import SegmentationCollator

__version__ = "0.3.0"

__all__ = [
    "CutMixCollator",
    "GaussianBias",
    "LocalityCallback",
    "LocalityImageProcessor",
    "LocalitySwinBackbone",
    "LocalitySwinConfig",
    "LocalitySwinForImageClassification",
    "LocalitySwinForSemanticSegmentation",
    "LocalitySwinModel",
    "LocalityTrainer",
    "LocalityViTBackbone",
    "LocalityViTConfig",
    "LocalityViTForImageClassification",
    "LocalityViTForSemanticSegmentation",
    "LocalityViTModel",
    "SegmentationCollator",
    "UserError",
    "add_test_time_registers",
    "analyze",
    "attention_maps",
    "check",
    "convert",
    "evaluate",
    "export",
    "extract_features",
    "gaussian_attention",
    "gaussian_parameters",
    "metric_path",
    "predict",
    "prr_pool",
    "push",
    "read_image",
    "study",
    "suggest",
    "train",
]

_LAZY_MODULES = {
    "CutMixCollator": ".transforms.cutmix_collator",
    "LocalityCallback": ".training.locality_callback",
    "LocalityTrainer": ".training.trainer",
    "SegmentationCollator": ".transforms.segmentation_collator",
    "UserError": ".core.errors",
    "add_test_time_registers": ".commands.convert",
    "analyze": ".commands.analyze",
    "check": ".commands.check",
    "convert": ".commands.convert",
    "evaluate": ".commands.evaluate",
    "export": ".commands.export",
    "attention_maps": ".commands.features",
    "extract_features": ".commands.features",
    "gaussian_parameters": ".commands.features",
    "metric_path": ".metrics",
    "predict": ".commands.predict",
    "push": ".commands.push",
    "read_image": ".transforms.image_files",
    "study": ".commands.study",
    "suggest": ".commands.suggest",
    "train": ".commands.train",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
