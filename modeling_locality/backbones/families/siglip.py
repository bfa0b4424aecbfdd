"""The vision tower of transformers' SigLIP, which has no class token."""

from transformers import PreTrainedConfig

from ..transformers_family import TransformersFamily


class SiglipFamily(TransformersFamily):
    name = "SigLIP"
    model_types = ("siglip_vision_model",)
    forward_flags = {"interpolate_pos_encoding": True}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 0
