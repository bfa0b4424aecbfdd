"""The vision tower of transformers' SigLIP, and of SigLIP 2 at a fixed resolution. It has no CLS token."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..backbone import Backbone
from ..spec import ModelSpec, split_packed
from ..transformers_family import TransformersFamily
from .clip import CLIPFamily


class SiglipFamily(TransformersFamily):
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
