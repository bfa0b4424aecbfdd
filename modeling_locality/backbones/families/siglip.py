"""The vision tower of transformers' SigLIP, and of SigLIP 2 at a fixed resolution. It has no class token."""

import dataclasses

from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..backbone import Backbone
from ..spec import ModelSpec, split_packed
from ..transformers_family import TransformersFamily
from ..transformers_layout import TEXT_TOWER, TOWER_RULES, transformers_spec

_RULES = [*TOWER_RULES, (r"^head\.(attention\.|mlp\.)?", "pooler."), (r"in_proj_", "qkv.")]


class SiglipFamily(TransformersFamily):
    name = "SigLIP"
    model_types = ("siglip_vision_model",)
    gains_from_readout = True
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

    def spec(self, model: nn.Module) -> ModelSpec:
        spec = transformers_spec(model, _RULES, TEXT_TOWER)
        if spec.has_head:
            spec.drop(r"^pooler\.", "the pooling head, which SigLIP's classifier does not use")
        split_packed(spec.tensors, "qkv", ("q_proj", "k_proj", "v_proj"))
        spec.tensors["embeddings.position_embeddings"] = spec.tensors["embeddings.position_embeddings"][None]
        spec.fields |= {"use_cls_token": False, "pooling": "attention" if "pooler.probe" in spec.tensors else "mean"}
        return spec
