"""The tasks by name."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..analysis.protocols.options import EvaluationOptions
from ..backbones.adapters import without_adapter
from ..backbones.conversion import faithful_copy
from ..backbones.exported import ExportedModel, find_export
from ..backbones.families.locality import is_ours
from ..backbones.loading import ModelSource, load_pretrained
from ..backbones.spec import auto_class_of
from ..core.devices import choose_device
from ..core.errors import UserError, blaming_input
from ..models import LocalityImageProcessor
from ..reports.card import CardSection, plain_section
from .classification.task import ClassificationTask
from .dino.task import DinoTask
from .segmentation.task import SegmentationTask
from .task import PredictionOptions, SupervisedTask, Task

TASKS: dict[str, Task] = {
    "classification": ClassificationTask(),
    "segmentation": SegmentationTask(),
    "dino": DinoTask(),
}


def find_task(auto_class: str, config: PreTrainedConfig) -> Task | None:
    """Return a model's task. Later tasks are asked first, so that a special case can take models from a general one."""
    for task in reversed(TASKS.values()):
        if task.owns(auto_class, config):
            return task
    return None


def saved_card_section(folder: Path) -> CardSection:
    """Return the task's part of the card for one of our models in `folder`."""
    with blaming_input(f"Cannot read the config in {folder}", StrictDataclassError):
        config = AutoConfig.from_pretrained(folder)
    architectures = config.architectures or []
    auto_class = next((auto for auto, name in config.auto_classes.items() if name in architectures), "AutoModel")
    task = find_task(auto_class, config)
    return task.card if task else plain_section(auto_class)


def open_task_model(
    source: ModelSource, options: PredictionOptions | EvaluationOptions
) -> tuple[SupervisedTask, PreTrainedModel, LocalityImageProcessor]:
    """Load a model that has a head, and convert it if it is not ours. A model object keeps its device by default."""
    if folder := find_export(source):
        if options.bf16 or options.merge_tokens or options.device not in (None, "cpu"):
            raise UserError("An export runs as it is, on the CPU. Leave out `device`, `bf16` and `merge_tokens`.")
        exported = ExportedModel(folder)
        return _require_task(exported.auto_class, exported.config, str(source)), exported, exported.image_processor
    pretrained = load_pretrained(source)
    model = without_adapter(pretrained.model)
    if not is_ours(model):
        model = faithful_copy(replace(pretrained, model=model))[1]
    task = _require_task(auto_class_of(model), model.config, pretrained.name)
    if isinstance(source, nn.Module) and options.device is None:
        model.to(next(source.parameters()).device)
    else:
        model.to(choose_device(options.device))
    if options.merge_tokens:
        model = task.merging_tokens(model, options.merge_tokens)
    return task, model, pretrained.processor


def _require_task(auto_class: str, config: PreTrainedConfig, name: str) -> SupervisedTask:
    task = find_task(auto_class, config)
    if not isinstance(task, SupervisedTask):
        raise UserError(
            f"{name} has no classifier or segmentation head. Train one with `locality train`, or score its "
            "features with `locality evaluate --protocol`."
        )
    return task
