"""Our own ViT and Swin."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ... import models
from ...models import MODEL_TYPES, LocalityImageProcessor
from ..backbone import Backbone, Readout
from ..family import TransformersFamily
from ..options import option_types
from ..reading import read_model, stored_processor
from ..spec import ModelSpec, auto_class_of, label_fields, label_names, named_tensors


def is_ours(model: nn.Module) -> bool:
    """Return whether this is a locality model. The config decides, because remote code brings its own classes."""
    return getattr(getattr(model, "config", None), "model_type", None) in MODEL_TYPES


class LocalityViTFamily(TransformersFamily):
    name = "locality ViT"
    model_types = ("locality_vit",)

    def load(self, location: str, config: Mapping[str, Any]) -> nn.Module | None:
        return read_model(location, models) if config.get("model_type") in self.model_types else None

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor | None:
        return getattr(model, "image_processor", None) or stored_processor(location)

    def backbone(self, model: nn.Module) -> Backbone:
        backbone = super().backbone(model)
        encoder = self.encoder(model)
        config = encoder.config
        backbone.num_prefix = config.num_prefix_tokens
        # Swin lacks these attributes, and so may a ViT that was loaded as the remote code of an earlier release.
        backbone.has_cls = getattr(config, "num_class_tokens", 0) > 0
        if getattr(config, "has_readout", False):
            backbone.readout = Readout(tuple(config.blocks_read), config.readout_smoothing)
        if getattr(encoder, "pooler", None):
            backbone.pooling_attention = encoder.pooler.probabilities
        if getattr(config, "num_jumbo_tokens", 0) or getattr(config, "register_neurons", None):
            backbone.mixes_tokens_in_mlp = True
        return backbone

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = model.config
        fields = {name: getattr(config, name) for name in option_types(type(config))}
        fields |= label_fields(label_names(config)) | {"base_model_name": getattr(config, "base_model_name", None)}
        tensors = named_tensors(model)
        return ModelSpec(model_type=config.model_type, fields=fields, tensors=tensors, auto_class=auto_class_of(model))


class LocalitySwinFamily(LocalityViTFamily):
    name = "locality Swin"
    model_types = ("locality_swin",)

    def backbone(self, model: nn.Module) -> Backbone:
        backbone = super().backbone(model)
        backbone.window_of = lambda block, grid: (block.window_size, block.shift_size)
        backbone.stages = len(self.encoder(model).config.depths)
        return backbone
