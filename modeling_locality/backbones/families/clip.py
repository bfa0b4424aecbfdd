"""The vision tower of transformers' CLIP."""

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from ..transformers_layout import transformers_spec

_RULES = [
    (r"^vision_model\.", ""),
    (r"patch_embedding", "projection"),
    (r"class_embedding", "cls_token"),
    (r"position_embedding\.weight", "position_embeddings"),
    (r"^pre_layrnorm", "embeddings.layernorm"),
    (r"^post_layernorm", "layernorm"),
    (r"self_attn", "attention"),
    (r"out_proj", "o_proj"),
    (r"\.layer_norm1", ".layernorm_before"),
    (r"\.layer_norm2", ".layernorm_after"),
]
_DROPPED = {r"^(visual_projection|text_model|text_projection|logit_scale)": "CLIP's projection and any text tower"}


class CLIPFamily(TransformersFamily):
    name = "CLIP"
    model_types = ("clip_vision_model",)
    forward_flags = {"interpolate_pos_encoding": True}

    def spec(self, model: nn.Module) -> ModelSpec:
        spec = transformers_spec(model, _RULES, _DROPPED)
        if spec.has_head:
            raise UserError("Cannot convert CLIP's classifier, which pools before the final LayerNorm. Give its tower.")
        spec.fields["use_pre_layernorm"] = True
        spec.notes.append("`last_hidden_state` is after the final LayerNorm, which CLIP applies to CLS alone.")
        tensors = spec.tensors
        tensors["embeddings.cls_token"] = tensors["embeddings.cls_token"].view(1, 1, -1)
        tensors["embeddings.position_embeddings"] = tensors["embeddings.position_embeddings"][None]
        tensors["embeddings.projection.bias"] = torch.zeros(spec.fields["hidden_size"])
        return spec

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        return self.encoder(model).post_layernorm(super().last_hidden_state(model, pixel_values))
