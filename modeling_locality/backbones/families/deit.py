"""transformers' distilled DeiT: a ViT with a second class token, which becomes our first register."""

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from ..transformers_layout import transformers_spec

_RULES = [("distillation_token", "register_tokens"), ("cls_classifier", "classifier")]
_DROPPED = {r"^pooler\.": "DeiT's tanh pooler; `pooler_output` is the normalised CLS token"}


class DeiTFamily(TransformersFamily):
    name = "distilled DeiT"
    model_types = ("deit",)
    forward_flags = {"interpolate_pos_encoding": True}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 2

    def pool(self, outputs: BaseModelOutputWithPooling, num_prefix: int) -> Tensor:
        return outputs.last_hidden_state[:, 0]  # its own pooler is a tanh layer that checkpoints often lack

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        spec = transformers_spec(model, _RULES, _DROPPED)
        spec.fields |= {"num_register_tokens": 1, "register_position_embeddings": True}
        if "distillation_classifier.weight" in spec.tensors:
            spec.join_distilled_classifiers("distillation_classifier")
        return spec
