"""transformers' Swin."""

import dataclasses
import re
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core.compat import replaced
from ...core.errors import UserError
from ..backbone import Backbone
from ..family import TransformersFamily
from ..spec import ModelSpec, label_names, named_tensors, square_side

_COPIED_FIELDS = ["image_size", "num_channels", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio"]
_COPIED_FIELDS += ["qkv_bias", "hidden_act", "layer_norm_eps"]
_COPIED_FIELDS += ["hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"]


class SwinFamily(TransformersFamily):
    name = "Swin"
    model_types = ("swin",)
    num_class_tokens = 0

    def backbone(self, model: nn.Module) -> Backbone:
        backbone = super().backbone(model)

        def pooled(pixel_values: Tensor) -> Tensor:
            # A block that meets a small input shrinks its window for good, so restore each window afterwards.
            with ExitStack() as stack:
                for block in backbone.blocks:
                    stack.enter_context(replaced(block, "window_size", block.window_size))
                    stack.enter_context(replaced(block, "shift_size", block.shift_size))
                return backbone.pooled(pixel_values)

        stages = len(self.encoder(model).config.depths)
        return dataclasses.replace(backbone, pooled=pooled, window_of=_window_of, stages=stages)

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = model.config
        if config.use_absolute_embeddings:
            raise UserError("Cannot convert a Swin with absolute position embeddings.")
        fields = {name: getattr(config, name) for name in _COPIED_FIELDS}
        fields["patch_size"] = square_side(config.patch_size)
        tensors = {_our_name(name): tensor for name, tensor in named_tensors(model).items()}
        spec = ModelSpec(model_type="locality_swin", fields=fields, tensors=tensors)
        spec.adopt_classifier(label_names(config))
        return spec


def _our_name(name: str) -> str:
    # transformers halves the grid at the end of a stage, and our Swin does so at the start of the next one.
    return re.sub(r"(\d+)(?=\.downsample)", lambda stage: str(int(stage[1]) + 1), name.removeprefix("encoder."))


def _window_of(block: Any, grid: tuple[int, int]) -> tuple[int, int]:
    if min(grid) < block.window_size:
        raise UserError("These images are too small for this Swin: a stage's grid is narrower than its window.")
    block.set_shift_and_window_size(grid)
    return int(block.window_size), int(block.shift_size)
