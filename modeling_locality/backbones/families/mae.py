"""The encoder of transformers' MAE, which we run with no patch masked."""

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...core.compat import replaced
from ...models import as_pair
from ..transformers_family import TransformersFamily


class MAEFamily(TransformersFamily):
    name = "MAE"
    model_types = ("vit_mae",)
    dropped = {r"^decoder\.": "MAE's decoder"}

    def run(self, encoder: PreTrainedModel, pixel_values: Tensor) -> BaseModelOutputWithPooling:
        height, width = as_pair(encoder.config.patch_size)
        num_patches = (pixel_values.shape[2] // height) * (pixel_values.shape[3] // width)
        # MAE shuffles the patches by sorting `noise`, so rising values keep them in order.
        noise = torch.arange(num_patches, device=pixel_values.device).expand(len(pixel_values), -1)
        with replaced(encoder.config, "mask_ratio", 0.0):
            return encoder(pixel_values, noise=noise, interpolate_pos_encoding=True, return_dict=True)
