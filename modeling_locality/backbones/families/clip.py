"""The vision towers of transformers' CLIP, with its projection, and of SigLIP."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core.errors import UserError
from ..backbone import Backbone
from ..family import TransformersFamily
from ..spec import ModelSpec, split_packed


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


class SiglipFamily(TransformersFamily):
    """SigLIP, and SigLIP 2 at a fixed resolution. Neither has a CLS token."""

    name = "SigLIP"
    model_types = ("siglip_vision_model",)
    gains_from_readout = True
    num_class_tokens = 0
    dropped = CLIPFamily.dropped
    rules = [*CLIPFamily.rules, (r"^head\.(attention\.|mlp\.)?", "pooler."), (r"in_proj_", "qkv.")]

    def backbone(self, model: nn.Module) -> Backbone:
        backbone = super().backbone(model)
        if hasattr(backbone.encoder, "head"):
            backbone.pooling_attention = partial(_pooling_attention, backbone.encoder.head)
        return backbone

    def spec(self, model: nn.Module) -> ModelSpec:
        spec = super().spec(model)
        if spec.has_head:
            spec.drop(r"^pooler\.", "the pooling head, which SigLIP's classifier does not use")
        split_packed(spec.tensors, "qkv", ("q_proj", "k_proj", "v_proj"))
        spec.tensors["embeddings.position_embeddings"] = spec.tensors["embeddings.position_embeddings"][None]
        spec.fields |= {"use_cls_token": False, "pooling": "attention" if "pooler.probe" in spec.tensors else "mean"}
        return spec


def _pooling_attention(head: Any, tokens: Tensor) -> Tensor:
    _, weights = head.attention(head.probe.expand(len(tokens), -1, -1), tokens, tokens, average_attn_weights=False)
    return weights[:, :, 0]
