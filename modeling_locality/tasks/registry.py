"""The tasks by name."""

from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..backbones.conversion import faithful_copy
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
from .task import SupervisedTask, Task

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
    source: ModelSource, device: str | None
) -> tuple[SupervisedTask, PreTrainedModel, LocalityImageProcessor]:
    """Load a model that has a head, and convert it if it is not ours. A model object keeps its device by default."""
    pretrained = load_pretrained(source)
    model = pretrained.model if is_ours(pretrained.model) else faithful_copy(pretrained)[1]
    task = find_task(auto_class_of(model), model.config)
    if not isinstance(task, SupervisedTask):
        raise UserError(
            f"{pretrained.name} has no classifier or segmentation head. Train one with `locality train`, or score its "
            "features with `locality evaluate --protocol`."
        )
    if isinstance(source, nn.Module) and device is None:
        return task, model.to(next(source.parameters()).device), pretrained.processor
    return task, model.to(choose_device(device)), pretrained.processor
