"""A model written as our config fields and named tensors, which is the form that every conversion passes through."""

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
from ..data.records import distinct_names
from ..models import HEAD_PREFIXES, as_pair

Rules = Sequence[tuple[str, str]]  # Each rule is a regular expression for a tensor's name, and its replacement.


@dataclass(kw_only=True)
class ModelSpec:
    """Everything that is needed to build one of our models."""

    fields: dict[str, Any]  # the keyword arguments of the config
    tensors: dict[str, Tensor]  # the weights, named as in the bare encoder or, for a head, in its task model
    model_type: str = "locality_vit"
    auto_class: str = "AutoModel"  # the Auto class of transformers that builds the model with its head
    notes: list[str] = field(default_factory=list)  # sentences that tell the user what was dropped or changed

    @property
    def has_head(self) -> bool:
        return any(map(is_head, self.tensors))

    def adopt_classifier(self, names: Sequence[str]) -> None:
        """Make this spec a classifier of the classes `names`, if its tensors include a classifier."""
        if "classifier.weight" in self.tensors:
            self.fields |= label_fields(names)
            self.auto_class = "AutoModelForImageClassification"

    def drop(self, pattern: str, what: str) -> None:
        """Remove the tensors whose names match `pattern`, and note `what` they were."""
        kept = {name: tensor for name, tensor in self.tensors.items() if not re.search(pattern, name)}
        if len(kept) < len(self.tensors):
            self.notes.append(f"Dropped {what}.")
        self.tensors = kept

    def drop_head(self) -> None:
        if self.has_head:
            self.notes.append("Replaced the source's head with a new one.")
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not is_head(name)}

    def join_distilled_classifiers(self, second: str) -> None:
        """Merge DeiT's two averaged classifiers into one that reads CLS and the distillation token side by side."""
        tensors = self.tensors
        tensors["classifier.weight"] = torch.cat([tensors["classifier.weight"], tensors.pop(f"{second}.weight")], 1) / 2
        tensors["classifier.bias"] = (tensors["classifier.bias"] + tensors.pop(f"{second}.bias")) / 2
        self.fields["pooling"] = "distilled"

    def make_config(self) -> PreTrainedConfig:
        # transformers refuses a wrong `out_indices` with a ValueError.
        with blaming_input("Invalid model options", StrictDataclassError, ValueError):
            return transformers.AutoConfig.for_model(self.model_type, **self.fields)

    def build(self, may_be_new: Callable[[str], bool] = lambda name: False) -> PreTrainedModel:
        """Return the model in evaluation mode. Only tensors whose names pass `may_be_new` may stay random."""
        model = getattr(transformers, self.auto_class).from_config(self.make_config())
        targets = named_tensors(model)
        resized = []
        for name, tensor in self.tensors.items():
            if name in targets and tensor.shape != targets[name].shape:
                resized.append(f"{name} is {tuple(tensor.shape)}, not {tuple(targets[name].shape)}")
        _refuse_tensors("do not fit", resized)
        _refuse_tensors("would be left over", sorted(self.tensors.keys() - targets.keys()))
        missing = sorted(targets.keys() - self.tensors.keys())
        _refuse_tensors("would be left random", [name for name in missing if not may_be_new(name)])
        for name, tensor in self.tensors.items():
            targets[name].copy_(tensor)
        return model.eval()


def _refuse_tensors(fault: str, names: list[str]) -> None:
    if names:
        raise UserError(f"Cannot convert this model with these options: tensors {fault} ({some(names, 3)}).")


def auto_class_of(model: PreTrainedModel) -> str:
    """Return the name of the Auto class that builds one of our models, or a subclass of one."""
    class_names = {base.__name__ for base in type(model).__mro__}
    for auto_class, name in model.config.auto_classes.items():
        if name in class_names:
            return auto_class
    return "AutoModel"


def is_gaussian_bias(name: str) -> bool:
    return ".gaussian." in name


def is_head(name: str) -> bool:
    return name.startswith(HEAD_PREFIXES)


def named_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the state dict without the base model's prefix, such as `vit.`."""
    prefix = f"{model.base_model_prefix}."
    return {name.removeprefix(prefix): tensor for name, tensor in model.state_dict().items()}


def rename(tensors: Mapping[str, Tensor], rules: Rules) -> dict[str, Tensor]:
    """Apply every rule to every name, in order."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def split_packed(tensors: dict[str, Tensor], packed: str, parts: Sequence[str]) -> None:
    """Split the tensors of each fused linear layer, such as `qkv`, into those of its `parts`."""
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
