"""The vision tower of transformers' SigLIP, which has no class token."""

import dataclasses

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..backbone import Backbone
from ..transformers_family import TransformersFamily


class SiglipFamily(TransformersFamily):
    name = "SigLIP"
    model_types = ("siglip_vision_model",)
    forward_flags = {"interpolate_pos_encoding": True}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 0

    def backbone(self, model: nn.Module) -> Backbone:
        head = getattr(self.encoder(model), "head", None)

        def pooling_attention(tokens: Tensor) -> Tensor:
            assert head is not None
            probe = head.probe.expand(len(tokens), -1, -1)
            return head.attention(probe, tokens, tokens, average_attn_weights=False)[1][:, :, 0]

        return dataclasses.replace(super().backbone(model), pooling_attention=head and pooling_attention)
