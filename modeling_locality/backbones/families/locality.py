"""Our own ViT and Swin."""

import dataclasses
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ... import models
from ...core.storage import Json
from ...models import MODEL_TYPES, LocalityImageProcessor
from ..backbone import Backbone, Readout
from ..options import option_types
from ..reading import read_model, stored_processor
from ..spec import ModelSpec, auto_class_of, label_fields, label_names, named_tensors
from ..transformers_family import TransformersFamily


def is_ours(model: nn.Module) -> bool:
    """Tell by the config and not by the class, as a model loaded as remote code has classes of its own."""
    return getattr(getattr(model, "config", None), "model_type", None) in MODEL_TYPES


class LocalityViTFamily(TransformersFamily):
    name = "locality ViT"
    model_types = ("locality_vit",)

    def load(self, location: str, config: Json) -> nn.Module | None:
        return read_model(location, models) if config.get("model_type") in self.model_types else None

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor | None:
        return getattr(model, "image_processor", None) or stored_processor(location)

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return config.num_prefix_tokens

    def backbone(self, model: nn.Module) -> Backbone:
        encoder = self.encoder(model)
        config = encoder.config
        # A model that was loaded as remote code of an earlier release has no readout and no pooler.
        has_readout, pooler = getattr(config, "has_readout", False), getattr(encoder, "pooler", None)
        return dataclasses.replace(
            super().backbone(model),
            has_cls=getattr(config, "num_class_tokens", 0) > 0,
            readout=Readout(tuple(config.blocks_read), config.readout_smoothing) if has_readout else None,
            pooling_attention=pooler and pooler.probabilities,
            mixes_tokens_in_mlp=any(getattr(config, name, None) for name in ("num_jumbo_tokens", "register_neurons")),
        )

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = model.config
        fields = {name: getattr(config, name) for name in option_types(type(config))}
        fields |= label_fields(label_names(config))
        return ModelSpec(
            model_type=config.model_type, fields=fields, tensors=named_tensors(model), auto_class=auto_class_of(model)
        )


class LocalitySwinFamily(LocalityViTFamily):
    name = "locality Swin"
    model_types = ("locality_swin",)

    def backbone(self, model: nn.Module) -> Backbone:
        return dataclasses.replace(super().backbone(model), window_of=_window_of)


def _window_of(block: Any, grid: tuple[int, int]) -> tuple[int, int]:
    return block.window_size, block.shift_size
