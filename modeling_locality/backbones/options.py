"""Changes the config fields of a model's spec, and adapts its tensors to them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..core.errors import UserError, suggest
from ..models import JOINING_POOLINGS, resize_position_table
from ..models.modeling_base import gate_fields
from .spec import ModelSpec

_FIXED_BY_WEIGHTS = {"hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "patch_size"}
_FIXED_BY_WEIGHTS |= {"num_channels", "num_jumbo_tokens", "use_cls_token"}
_FIXED_BY_WEIGHTS |= {"embed_dim", "depths", "num_heads", "window_size"}  # These are Swin's.
_POSITIONS = "embeddings.position_embeddings"
_REGISTERS = "embeddings.register_tokens"


def option_types(config_class: type) -> dict[str, Any]:
    """Return the config fields that users may set, with their types."""
    internal = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"format_version", "base_model_name"}
    types = {}
    for field in dataclasses.fields(config_class):
        if field.name not in internal and not field.name.startswith("_"):
            types[field.name] = field.type
    return types | {"out_indices": list[int] | None}


def changes_pooled_width(old: str, new: str) -> bool:
    return (old in JOINING_POOLINGS) != (new in JOINING_POOLINGS)


def with_options(spec: ModelSpec, options: Mapping[str, Any]) -> ModelSpec:
    """Return a copy of `spec` with the config fields in `options` changed."""
    old = spec.make_config()
    known = [*option_types(type(old)), "problem_type"]
    for name, value in options.items():
        if name not in known:
            raise UserError(f"`{name}` is not an option of {type(old).__name__}.{suggest(name, known)}")
        if name in _FIXED_BY_WEIGHTS and value != getattr(old, name):
            raise UserError(f"`{name}` is {getattr(old, name)} in the pretrained weights and cannot become {value}.")
    has_bias = options.get("use_gaussian_bias", old.use_gaussian_bias)
    gate = gate_fields(old.use_gaussian_bias, has_bias, options.get("gaussian_bias_gate", True))
    fields = spec.fields | gate | dict(options)
    if fields.get("projection_dim") and changes_pooled_width(old.pooling, fields.get("pooling", old.pooling)):
        fields["projection_dim"] = None  # The projection was trained on a vector of another width.
    changed = dataclasses.replace(spec, fields=fields, tensors=dict(spec.tensors), notes=list(spec.notes))
    new = changed.make_config()
    if old.use_gaussian_bias and new.gaussian_bias_gate and not old.gaussian_bias_gate:
        raise UserError("This model's Gaussian bias is already trained; a new gate at 0 would switch it off.")
    if old.gaussian_bias_gate and new.gaussian_bias_gate:  # The weights were trained at this scale.
        changed.fields["gaussian_bias_gate_scale"] = old.gaussian_bias_gate_scale
    if not new.use_gaussian_bias:
        changed.drop(r"\.gaussian\.", "the Gaussian bias")
    if new.pooling != "attention":
        changed.drop(r"^pooler\.", f"the attention-pooling head, as `pooling` is {new.pooling}")
    if not getattr(new, "projection_dim", None):
        changed.drop(r"^visual_projection\.", "CLIP's projection")
    tensors = changed.tensors
    if hasattr(old, "num_register_tokens") and new.num_register_tokens > old.num_register_tokens:
        _add_registers(tensors, old, new)
    if _POSITIONS in tensors and hasattr(old, "grid"):
        tensors[_POSITIONS] = resize_position_table(tensors[_POSITIONS], old.grid, new.grid, old.interpolate_antialias)
    return changed


def _add_registers(tensors: dict[str, torch.Tensor], old: PreTrainedConfig, new: PreTrainedConfig) -> None:
    added = new.num_register_tokens - old.num_register_tokens
    # Registers that start equal would get equal gradients and stay equal. Test-time registers start at zero.
    fresh = torch.randn(1, added, old.hidden_size, generator=torch.Generator().manual_seed(0)) * old.initializer_range
    if new.register_neurons and not old.register_neurons:
        fresh[:, -new.num_test_time_registers :] = 0
    # The new registers go before any test-time registers, which must stay the last ones.
    position = old.num_register_tokens
    if old.register_neurons:
        position -= old.num_test_time_registers
    kept = tensors.get(_REGISTERS, fresh[:, :0]).cpu()
    tensors[_REGISTERS] = torch.cat([kept[:, :position], fresh, kept[:, position:]], dim=1)
    if old.register_position_embeddings and _POSITIONS in tensors:
        table = tensors[_POSITIONS].cpu()
        row = position + old.num_class_rows
        tensors[_POSITIONS] = torch.cat([table[:, :row], torch.zeros_like(fresh), table[:, row:]], dim=1)
