"""transformers' DINOv2, with or without registers."""

from transformers import PreTrainedConfig, PreTrainedModel

from ..spec import ModelSpec, split_packed
from ..transformers_family import TransformersFamily
from ..transformers_layout import DINO_RULES, transformers_spec

_RULES = [
    *DINO_RULES,
    # The names in transformers 5.17
    (r"weights_in", "fc1"),
    (r"weights_out", "fc2"),
]


class Dinov2Family(TransformersFamily):
    name = "DINOv2"
    model_types = ("dinov2", "dinov2_with_registers")

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 1 + getattr(config, "num_register_tokens", 0)

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        spec = transformers_spec(model, _RULES)
        if model.config.use_swiglu_ffn and "layers.0.mlp.gate.weight" not in spec.tensors:
            split_packed(spec.tensors, "fc1", ("gate", "fc1"))
            spec.fields["intermediate_size"] //= 2
        spec.fields["interpolate_antialias"] = model.config.model_type == "dinov2_with_registers"
        if not spec.fields.get("num_register_tokens"):
            spec.tensors.pop("embeddings.register_tokens", None)
        if spec.has_head:
            spec.fields["pooling"] = "cls_mean"
        return spec

    def check_size(self, config: PreTrainedConfig) -> None:
        """Take the processor's size. The model is built for 518 px, which would only take longer."""
