"""transformers' Swin."""

import dataclasses
import re
from contextlib import ExitStack
from itertools import product
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...core.compat import replaced
from ...core.errors import UserError
from ..backbone import Backbone
from ..spec import ModelSpec, label_names, named_tensors, square_side
from ..transformers_family import TransformersFamily

_SHARED_FIELDS = (
    *("image_size", "num_channels", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio", "qkv_bias"),
    *("hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "layer_norm_eps"),
)


class SwinFamily(TransformersFamily):
    name = "Swin"
    model_types = ("swin",)
    forward_flags = {"interpolate_pos_encoding": True}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 0

    def backbone(self, model: nn.Module) -> Backbone:
        backbone = super().backbone(model)

        def pooled(pixel_values: Tensor) -> Tensor:
            with ExitStack() as stack:  # a block that meets a small input would shrink its window for good
                for block, name in product(backbone.blocks, ("window_size", "shift_size")):
                    stack.enter_context(replaced(block, name, getattr(block, name)))
                return backbone.pooled(pixel_values)

        return dataclasses.replace(backbone, pooled=pooled, window_of=_window_of)

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = model.config
        if config.use_absolute_embeddings:
            raise UserError("Cannot convert a Swin with absolute position embeddings.")
        fields = {name: getattr(config, name) for name in _SHARED_FIELDS}
        fields["patch_size"] = square_side(config.patch_size)
        tensors = {_our_name(name): tensor for name, tensor in named_tensors(model).items()}
        spec = ModelSpec(model_type="locality_swin", fields=fields, tensors=tensors)
        spec.adopt_classifier(label_names(config))
        return spec


def _our_name(name: str) -> str:
    # transformers halves the grid at the end of a stage, and ours at the start of the next.
    return re.sub(r"(\d+)(?=\.downsample)", lambda stage: str(int(stage[1]) + 1), name.removeprefix("encoder."))


def _window_of(block: Any, grid: tuple[int, int]) -> tuple[int, int]:
    if min(grid) < block.window_size:
        raise UserError("These images are too small for this Swin: a stage's grid is narrower than its window.")
    block.set_shift_and_window_size(grid)
    return int(block.window_size), int(block.shift_size)
