"""transformers' DINOv3 ViT."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from ..transformers_layout import DINO_RULES, transformers_spec

_RULES = [
    (r"^(model\.)?layers?\.", "layers."),
    (r"patch_embeddings", "projection"),
    (r"^norm\.", "layernorm."),
    *DINO_RULES,
]


class Dinov3Family(TransformersFamily):
    name = "DINOv3"
    model_types = ("dinov3_vit",)

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 1 + config.num_register_tokens

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = model.config
        spec = transformers_spec(model, _RULES)
        spec.fields |= {
            "position_embedding_type": "axial_rope",
            "axial_rope_base": config.rope_theta,
            "use_swiglu_ffn": config.use_gated_mlp,
            "attention_probs_dropout_prob": config.attention_dropout,
        }
        if not config.num_register_tokens:
            del spec.tensors["embeddings.register_tokens"]
        for name in [name for name in spec.tensors if name.endswith(".weight")]:  # any of its layers may have no bias
            spec.tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(spec.tensors[name])))
        return spec
