"""transformers' ViT."""

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from ..transformers_layout import transformers_spec


class ViTFamily(TransformersFamily):
    name = "ViT"
    model_types = ("vit",)
    gains_from_readout = True
    forward_flags = {"interpolate_pos_encoding": True}

    def pool(self, outputs: BaseModelOutputWithPooling, num_prefix: int) -> Tensor:
        return outputs.last_hidden_state[:, 0]  # its own pooler is a tanh layer that checkpoints often lack

    def spec(self, model: nn.Module) -> ModelSpec:
        dropped = {r"^pooler\.": "ViT's tanh pooler; `pooler_output` is the normalised CLS token"}
        return transformers_spec(model, dropped=dropped)
