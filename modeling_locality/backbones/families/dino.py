"""transformers' DINOv2, with or without registers, and its DINOv3 ViT."""

import torch
from transformers import PreTrainedModel

from ..family import TransformersFamily
from ..spec import ModelSpec, split_packed


class Dinov2Family(TransformersFamily):
    name = "DINOv2"
    model_types = ("dinov2", "dinov2_with_registers")
    checks_at_config_size = False  # Its config says 518 px, which would only make the check slower.
    rules = [
        (r"\.norm1", ".layernorm_before"),
        (r"\.norm2", ".layernorm_after"),
        (r"layer_scale1\.lambda1", "attention_scale.scale"),
        (r"layer_scale2\.lambda1", "mlp_scale.scale"),
        (r"gate_proj", "gate"),
        (r"up_proj|weights_in", "fc1"),  # transformers 5.17 uses the second name of these two pairs.
        (r"down_proj|weights_out", "fc2"),
    ]

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        spec = super().spec(model)
        if model.config.use_swiglu_ffn and "layers.0.mlp.gate.weight" not in spec.tensors:
            split_packed(spec.tensors, "fc1", ("gate", "fc1"))
            spec.fields["intermediate_size"] //= 2
        spec.fields["interpolate_antialias"] = model.config.model_type == "dinov2_with_registers"
        if not spec.fields.get("num_register_tokens"):
            spec.tensors.pop("embeddings.register_tokens", None)
        if spec.has_head:
            spec.fields["pooling"] = "cls_mean"
        return spec


class Dinov3Family(TransformersFamily):
    name = "DINOv3"
    model_types = ("dinov3_vit",)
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
