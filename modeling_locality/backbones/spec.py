"""A model as our config fields and named tensors, and building it from those."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.errors import UserError, blaming_input, some
from ..core.storage import Json
from ..data.records import distinct_names
from ..models.configuration_base import as_pair
from ..models.modeling_base import HEAD_PREFIXES


@dataclass(kw_only=True)
class ModelSpec:
    """Encoder tensors are named as in the bare encoder, and a head's as in its task model.

    Attributes:
        auto_class: The Auto class of transformers that builds the model with its head.
        notes: What the user should know about how the source was read.
    """

    fields: Json
    tensors: dict[str, Tensor]
    model_type: str = "locality_vit"
    auto_class: str = "AutoModel"
    notes: list[str] = field(default_factory=list)

    @property
    def has_head(self) -> bool:
        return any(map(is_head, self.tensors))

    def adopt_classifier(self, names: Sequence[str]) -> None:
        """Make this a classifier of `names`, if its tensors hold one."""
        if "classifier.weight" in self.tensors:
            self.fields |= label_fields(names)
            self.auto_class = "AutoModelForImageClassification"

    def drop(self, pattern: str, what: str) -> None:
        """Remove the tensors whose names match, and note `what` they were."""
        kept = {name: tensor for name, tensor in self.tensors.items() if not re.search(pattern, name)}
        if len(kept) < len(self.tensors):
            self.notes.append(f"Dropped {what}.")
        self.tensors = kept

    def join_distilled_classifiers(self, second: str) -> None:
        """DeiT averages a classifier of CLS with the `second`, of the distillation token. One of both is the same."""
        tensors = self.tensors
        tensors["classifier.weight"] = torch.cat([tensors["classifier.weight"], tensors.pop(f"{second}.weight")], 1) / 2
        tensors["classifier.bias"] = (tensors["classifier.bias"] + tensors.pop(f"{second}.bias")) / 2
        self.fields["pooling"] = "distilled"

    def make_config(self) -> PreTrainedConfig:
        # transformers refuses `out_indices` with a ValueError.
        with blaming_input("Invalid model options", StrictDataclassError, ValueError):
            return transformers.AutoConfig.for_model(self.model_type, **self.fields)

    def build(self, may_be_new: Callable[[str], bool] = lambda name: False) -> PreTrainedModel:
        """Return the model in evaluation mode. Only tensors whose names pass `may_be_new` may start fresh."""
        model = getattr(transformers, self.auto_class).from_config(self.make_config())
        targets = named_tensors(model)
        missing = [name for name in targets.keys() - self.tensors.keys() if not may_be_new(name)]
        resized = [
            f"{name} is {tuple(tensor.shape)}, not {tuple(targets[name].shape)}"
            for name, tensor in self.tensors.items()
            if name in targets and tensor.shape != targets[name].shape
        ]
        for names, fault in (
            (resized, "do not fit"),
            (sorted(self.tensors.keys() - targets.keys()), "would be left over"),
            (sorted(missing), "would be left random"),
        ):
            if names:
                raise UserError(f"Cannot convert this model with these options: tensors {fault} ({some(names, 3)}).")
        for name, tensor in self.tensors.items():
            targets[name].copy_(tensor)
        return model.eval()


def auto_class_of(model: PreTrainedModel) -> str:
    """Name the Auto class that builds one of our models, or a subclass of one."""
    class_names = {base.__name__ for base in type(model).__mro__}
    return next((auto for auto, name in model.config.auto_classes.items() if name in class_names), "AutoModel")


def is_gaussian_bias(name: str) -> bool:
    return ".gaussian." in name


def named_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    prefix = f"{model.base_model_prefix}."
    return {name.removeprefix(prefix): tensor for name, tensor in model.state_dict().items()}


def is_head(name: str) -> bool:
    return name.startswith(HEAD_PREFIXES)


def rename(tensors: Mapping[str, Tensor], rules: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    """Apply every (pattern, replacement) to every name, in order."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def split_packed(tensors: dict[str, Tensor], packed: str, parts: tuple[str, ...]) -> None:
    """Cut each tensor of a fused linear layer into those of its parts."""
    for name in [name for name in tensors if f".{packed}." in name]:
        for part, tensor in zip(parts, tensors.pop(name).chunk(len(parts)), strict=True):
            tensors[name.replace(f".{packed}.", f".{part}.")] = tensor


def label_fields(names: Sequence[str]) -> dict[str, Any]:
    if not names:
        return {"id2label": None, "label2id": None}
    ids = {name: index for index, name in enumerate(distinct_names(names))}
    return {"id2label": dict(enumerate(names)), "label2id": ids}


def label_names(config: PreTrainedConfig) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def square_side(patch_size: int | Sequence[int]) -> int:
    height, width = as_pair(patch_size)
    if height != width:
        raise UserError(f"Cannot convert a model with {height}x{width} patches; they must be square.")
    return height
