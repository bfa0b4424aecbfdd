"""transformers' DINOv3 ViT."""

from transformers import PreTrainedConfig

from ..transformers_family import TransformersFamily


class Dinov3Family(TransformersFamily):
    name = "DINOv3"
    model_types = ("dinov3_vit",)

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 1 + config.num_register_tokens
