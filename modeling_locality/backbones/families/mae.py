"""The encoder of transformers' MAE, run with no patch masked."""

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...core.compat import replaced
from ...models.configuration_base import as_pair
from ..spec import ModelSpec
from ..transformers_family import TransformersFamily
from ..transformers_layout import transformers_spec


class MAEFamily(TransformersFamily):
    name = "MAE"
    model_types = ("vit_mae",)

    def run(self, encoder: PreTrainedModel, pixel_values: Tensor) -> BaseModelOutputWithPooling:
        height, width = as_pair(encoder.config.patch_size)
        num_patches = (pixel_values.shape[2] // height) * (pixel_values.shape[3] // width)
        # It shuffles the patches by sorting `noise`, so rising values keep their order.
        noise = torch.arange(num_patches, device=pixel_values.device).expand(len(pixel_values), -1)
        with replaced(encoder.config, "mask_ratio", 0.0):
            return encoder(pixel_values, noise=noise, interpolate_pos_encoding=True, return_dict=True)

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        return transformers_spec(model, dropped={r"^decoder\.": "MAE's decoder"})
