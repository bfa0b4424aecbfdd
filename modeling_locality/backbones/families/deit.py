"""transformers' distilled DeiT: a ViT with a second class token."""

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..transformers_family import TransformersFamily


class DeiTFamily(TransformersFamily):
    name = "distilled DeiT"
    model_types = ("deit",)
    forward_flags = {"interpolate_pos_encoding": True}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 2

    def pool(self, outputs: BaseModelOutputWithPooling, num_prefix: int) -> Tensor:
        return outputs.last_hidden_state[:, 0]  # its own pooler is a tanh layer that checkpoints often lack
