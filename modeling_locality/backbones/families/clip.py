"""The vision tower of transformers' CLIP, with its projection."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core.errors import UserError
from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from ..transformers_layout import TEXT_TOWER, TOWER_RULES, transformers_spec

_RULES = [*TOWER_RULES, (r"class_embedding", "cls_token"), (r"^pre_layrnorm", "embeddings.layernorm")]


class CLIPFamily(TransformersFamily):
    name = "CLIP"
    model_types = ("clip_vision_model",)
    forward_flags = {"interpolate_pos_encoding": True}

    def converts(self, model: nn.Module) -> bool:
        return not hasattr(model, "classifier")

    def spec(self, model: nn.Module) -> ModelSpec:
        spec = transformers_spec(model, _RULES, TEXT_TOWER)
        if spec.has_head:
            raise UserError("Cannot convert CLIP's classifier, which pools before the final LayerNorm. Give its tower.")
        spec.fields["use_pre_layernorm"] = True
        spec.notes.append("`last_hidden_state` is after the final LayerNorm, which CLIP applies to CLS alone.")
        tensors = spec.tensors
        tensors["embeddings.cls_token"] = tensors["embeddings.cls_token"].view(1, 1, -1)
        tensors["embeddings.position_embeddings"] = tensors["embeddings.position_embeddings"][None]
        tensors["embeddings.projection.bias"] = torch.zeros(spec.fields["hidden_size"])
        if "visual_projection.weight" in tensors:
            spec.fields["projection_dim"] = len(tensors["visual_projection.weight"])
        return spec

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        return self.encoder(model).post_layernorm(super().last_hidden_state(model, pixel_values))

    def pooled_outputs(self, model: PreTrainedModel, pixel_values: Tensor) -> Mapping[str, Tensor]:
        outputs = dict(super().pooled_outputs(model, pixel_values))
        if hasattr(model, "visual_projection"):
            outputs["image_embeds"] = model.visual_projection(outputs["pooler_output"])
        return outputs
