"""transformers' DINOv3 ViT."""

import torch
from transformers import PreTrainedModel

from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from .dinov2 import Dinov2Family


class Dinov3Family(TransformersFamily):
    name = "DINOv3"
    model_types = ("dinov3_vit",)
    forward_flags = {}
    rules = [(r"^(model\.)?layers?\.", "layers."), (r"patch_embeddings", "projection"), (r"^norm\.", "layernorm.")]
    rules += Dinov2Family.rules

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = model.config
        spec = super().spec(model)
        spec.fields["position_embedding_type"] = "axial_rope"
        spec.fields["axial_rope_base"] = config.rope_theta
        spec.fields["use_swiglu_ffn"] = config.use_gated_mlp
        spec.fields["attention_probs_dropout_prob"] = config.attention_dropout
        if not config.num_register_tokens:
            del spec.tensors["embeddings.register_tokens"]
        for name, tensor in list(spec.tensors.items()):
            if name.endswith(".weight"):  # Any of DINOv3's layers may lack a bias, and ours all have one.
                spec.tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(tensor)))
        return spec
