"""transformers' ViT and its close relatives: DeiT and MAE."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...core.compat import replaced
from ...models import as_pair
from ..family import TransformersFamily
from ..spec import ModelSpec


class ViTFamily(TransformersFamily):
    name = "ViT"
    model_types = ("vit",)
    gains_from_readout = True
    pools_cls = True
    dropped = {r"^pooler\.": "ViT's tanh pooler; `pooler_output` is the normalised CLS token"}


class DeiTFamily(TransformersFamily):
    """A ViT with a distillation token, which becomes our first register."""

    name = "distilled DeiT"
    model_types = ("deit",)
    num_class_tokens = 2
    pools_cls = True
    rules = [("distillation_token", "register_tokens"), ("cls_classifier", "classifier")]
    dropped = {r"^pooler\.": "DeiT's tanh pooler; `pooler_output` is the normalised CLS token"}

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        spec = super().spec(model)
        spec.fields |= {"num_register_tokens": 1, "register_position_embeddings": True}
        if "distillation_classifier.weight" in spec.tensors:
            spec.join_distilled_classifiers("distillation_classifier")
        return spec


class MAEFamily(TransformersFamily):
    """MAE's encoder, which we run with no patch masked."""

    name = "MAE"
    model_types = ("vit_mae",)
    dropped = {r"^decoder\.": "MAE's decoder"}

    def run(self, encoder: Any, pixel_values: Tensor) -> BaseModelOutputWithPooling:
        height, width = as_pair(encoder.config.patch_size)
        num_patches = (pixel_values.shape[2] // height) * (pixel_values.shape[3] // width)
        # MAE shuffles the patches by sorting `noise`, so rising values keep them in order.
        noise = torch.arange(num_patches, device=pixel_values.device).expand(len(pixel_values), -1)
        with replaced(encoder.config, "mask_ratio", 0.0):
            return encoder(pixel_values, noise=noise, interpolate_pos_encoding=True, return_dict=True)
