"""A checkpoint restated in our config fields and tensor names, and the model built from that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import transformers
from torch import Tensor

from ..errors import UserError, some
from ..models.modeling_base import HEAD_PREFIXES

AUTO_CLASSES = {
    None: "AutoModel",
    "classification": "AutoModelForImageClassification",
    "segmentation": "AutoModelForSemanticSegmentation",
    "backbone": "AutoBackbone",
}


@dataclass(kw_only=True)
class Imported:
    """Encoder tensors are named as in the bare encoder, and a head's as in its task model."""

    fields: dict[str, Any]
    tensors: dict[str, Tensor]
    model_type: str = "locality_vit"
    task: str | None = None
    notes: list[str] = field(default_factory=list)

    def make_config(self) -> Any:
        return transformers.AutoConfig.for_model(self.model_type, **self.fields)

    def build(self, may_be_new: str | None = None) -> Any:
        """The model in evaluation mode. Only tensors whose names match the pattern `may_be_new` may start fresh."""
        model = getattr(transformers, AUTO_CLASSES[self.task]).from_config(self.make_config())
        targets = named_tensors(model)
        missing = [name for name in targets.keys() - self.tensors.keys() if not re.search(may_be_new or "$^", name)]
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


def named_tensors(model: Any) -> dict[str, Tensor]:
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


def label_fields(names: Sequence[str]) -> dict[str, Any]:
    if not names:
        return {"id2label": None, "label2id": None}
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def label_names(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def square_side(patch_size: Any) -> int:
    height, width = (patch_size, patch_size) if isinstance(patch_size, int) else patch_size
    if height != width:
        raise UserError(f"Cannot convert a model with {height}x{width} patches; they must be square.")
    return height
