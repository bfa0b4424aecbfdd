"""The vision tower of transformers' CLIP, with its projection."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core.errors import UserError
from ..spec import ModelSpec
from ..transformers_family import TransformersFamily


class CLIPFamily(TransformersFamily):
    name = "CLIP"
    model_types = ("clip_vision_model",)
    dropped = {r"^(text_model|text_projection|logit_scale|logit_bias)": "the text tower"}
    rules = [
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

    def converts(self, model: nn.Module) -> bool:
        return not hasattr(model, "classifier")

    def spec(self, model: nn.Module) -> ModelSpec:
        if not self.converts(model):
            raise UserError("Cannot convert CLIP's classifier, which pools before the final LayerNorm. Give its tower.")
        spec = super().spec(model)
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

    def pooled_outputs(self, model: PreTrainedModel, pixel_values: Tensor) -> dict[str, Tensor]:
        outputs = super().pooled_outputs(model, pixel_values)
        if hasattr(model, "visual_projection"):
            outputs["image_embeds"] = model.visual_projection(outputs["pooler_output"])
        return outputs
