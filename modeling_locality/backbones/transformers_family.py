"""What the families that are built on transformers share."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .backbone import Backbone
from .family import Family
from .hooks import hook_transformers_attention

_FINAL_NORMS = ("layernorm", "post_layernorm", "norm")


class TransformersFamily(Family):
    """Such a model loads with `from_pretrained`, and attends through transformers' attention interface.

    Attributes:
        model_types: Those of the family's bare vision encoders.
        forward_flags: What its forward pass needs to take any image size.
    """

    model_types: tuple[str, ...]
    forward_flags: Mapping[str, bool] = {}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return 1

    def run(self, encoder: PreTrainedModel, pixel_values: Tensor) -> BaseModelOutputWithPooling:
        return encoder(
            pixel_values, output_attentions=False, output_hidden_states=False, return_dict=True, **self.forward_flags
        )

    def pool(self, outputs: BaseModelOutputWithPooling, num_prefix: int) -> Tensor:
        if getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output
        return outputs.last_hidden_state[:, 0] if num_prefix else outputs.last_hidden_state.mean(1)

    def encoder(self, model: nn.Module) -> PreTrainedModel:
        """Find the bare vision encoder, under any task head or beside a text tower. None if there is none."""
        return next(filter(self._is_encoder, model.modules()), None)

    def _is_encoder(self, module: PreTrainedModel) -> bool:
        is_model = isinstance(module, PreTrainedModel) and not isinstance(module, BackboneMixin)
        return is_model and module.config.model_type in self.model_types and hasattr(module, "embeddings")

    def owns(self, model: nn.Module) -> bool:
        return self.encoder(model) is not None

    def backbone(self, model: nn.Module) -> Backbone:
        encoder = self.encoder(model)
        num_prefix = self.num_prefix(encoder.config)
        layers = [module for module in encoder.modules() if isinstance(module, GradientCheckpointingLayer)]

        def pooled(pixel_values: Tensor) -> Tensor:
            return self.pool(self.run(encoder, pixel_values), num_prefix)

        return Backbone(
            encoder=encoder,
            blocks=[layer for layer in layers if hasattr(layer, "attention") or hasattr(layer, "self_attn")],
            projection=next(module for module in encoder.modules() if isinstance(module, nn.Conv2d)),
            num_prefix=num_prefix,
            has_cls=num_prefix > 0,
            pooled=pooled,
            final_norm=next(filter(None, (getattr(encoder, name, None) for name in _FINAL_NORMS)), nn.Identity()),
            hook_attention=partial(hook_transformers_attention, encoder.config),
        )

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        return self.run(self.encoder(model), pixel_values).last_hidden_state
