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

from .extensions import install
from .models import (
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
)

if TYPE_CHECKING:
    from .core.errors import UserError
    from .jobs.analyze import analyze
    from .jobs.check import check
    from .jobs.convert import add_test_time_registers, convert
    from .jobs.evaluate import evaluate
    from .jobs.export import export
    from .jobs.features import attention_maps, extract_features, gaussian_parameters
    from .jobs.predict import predict
    from .jobs.push import push
    from .jobs.study import study
    from .jobs.suggest import suggest
    from .jobs.train import train
    from .metrics import metric_path
    from .tasks.classification.collator import CutMixCollator
    from .tasks.segmentation.collator import SegmentationCollator
    from .trainer.locality_callback import LocalityCallback
    from .trainer.trainer import LocalityTrainer

install()

__version__ = "0.2.0"

__all__ = [
    "CutMixCollator",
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
    "gaussian_parameters",
    "metric_path",
    "predict",
    "push",
    "study",
    "suggest",
    "train",
]

_LAZY_MODULES = {
    "CutMixCollator": ".tasks.classification.collator",
    "LocalityCallback": ".trainer.locality_callback",
    "LocalityTrainer": ".trainer.trainer",
    "SegmentationCollator": ".tasks.segmentation.collator",
    "UserError": ".core.errors",
    "add_test_time_registers": ".jobs.convert",
    "analyze": ".jobs.analyze",
    "check": ".jobs.check",
    "convert": ".jobs.convert",
    "evaluate": ".jobs.evaluate",
    "export": ".jobs.export",
    "attention_maps": ".jobs.features",
    "extract_features": ".jobs.features",
    "gaussian_parameters": ".jobs.features",
    "metric_path": ".metrics",
    "predict": ".jobs.predict",
    "push": ".jobs.push",
    "study": ".jobs.study",
    "suggest": ".jobs.suggest",
    "train": ".jobs.train",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
