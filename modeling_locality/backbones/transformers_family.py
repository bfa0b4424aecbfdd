"""The base class of the families that transformers implements, and the tensor names that they share."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .backbone import Backbone
from .family import Family
from .hooks import hook_transformers_attention
from .spec import ModelSpec, Rules, label_names, named_tensors, rename, square_side

_COMMON_RULES = [
    (r"^encoder\.layers?\.", "layers."),
    (r"patch_embeddings\.projection", "projection"),
    # transformers 5.17 still uses these two names.
    (r"attention\.attention\.(q|k|v)(uery|ey|alue)\.", r"attention.\1_proj."),
    (r"attention\.output\.dense", "attention.o_proj"),
]
# Our configs use transformers' names for these fields.
_COPIED_FIELDS = ["hidden_size", "num_hidden_layers", "num_attention_heads", "num_register_tokens", "layerscale_value"]
_COPIED_FIELDS += ["image_size", "num_channels", "qkv_bias", "hidden_act", "use_swiglu_ffn", "layer_norm_eps"]
_COPIED_FIELDS += ["hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"]


class TransformersFamily(Family):
    """A family whose models load with `from_pretrained` and use transformers' attention registry.

    Attributes:
        model_types: The `model_type` of each of the family's bare vision encoders.
        forward_flags: The arguments with which its forward pass takes any image size.
        num_class_tokens: The number of prefix tokens, not counting registers.
        pools_cls: Whether CLS replaces the encoder's own pooler, a tanh layer that checkpoints often lack.
        rules: The family's own rules for renaming tensors, which apply before the common ones.
        dropped: A pattern for each group of tensors that our model has no place for, with a description of it.
    """

    model_types: tuple[str, ...]
    forward_flags: Mapping[str, bool] = {"interpolate_pos_encoding": True}
    num_class_tokens = 1
    pools_cls = False
    rules: Rules = ()
    dropped: Mapping[str, str] = {}

    def num_prefix(self, config: PreTrainedConfig) -> int:
        return self.num_class_tokens + getattr(config, "num_register_tokens", 0)

    def run(self, encoder: PreTrainedModel, pixel_values: Tensor) -> BaseModelOutputWithPooling:
        flags = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
        return encoder(pixel_values, **flags, **self.forward_flags)

    def encoder(self, model: nn.Module) -> PreTrainedModel:
        """Return the bare vision encoder under any task head or beside a text tower, or None if there is none."""
        for module in model.modules():
            is_in_family = isinstance(module, PreTrainedModel) and module.config.model_type in self.model_types
            if is_in_family and hasattr(module, "embeddings") and not isinstance(module, BackboneMixin):
                return module
        return None

    def owns(self, model: nn.Module) -> bool:
        return self.encoder(model) is not None

    def backbone(self, model: nn.Module) -> Backbone:
        encoder = self.encoder(model)
        num_prefix = self.num_prefix(encoder.config)
        layers = [module for module in encoder.modules() if isinstance(module, GradientCheckpointingLayer)]
        norms = [getattr(encoder, name, None) for name in ("layernorm", "post_layernorm", "norm")]

        def pooled(pixel_values: Tensor) -> Tensor:
            outputs = self.run(encoder, pixel_values)
            if not self.pools_cls and outputs.get("pooler_output") is not None:
                return outputs.pooler_output
            return outputs.last_hidden_state[:, 0] if num_prefix else outputs.last_hidden_state.mean(1)

        return Backbone(
            encoder=encoder,
            blocks=[layer for layer in layers if hasattr(layer, "attention") or hasattr(layer, "self_attn")],
            projection=next(module for module in encoder.modules() if isinstance(module, nn.Conv2d)),
            num_prefix=num_prefix,
            has_cls=num_prefix > 0,
            pooled=pooled,
            final_norm=next(filter(None, norms), nn.Identity()),
            hook_attention=partial(hook_transformers_attention, encoder.config),
        )

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        config = getattr(model.config, "vision_config", model.config)
        fields = {name: getattr(config, name) for name in _COPIED_FIELDS if hasattr(config, name)}
        spec = ModelSpec(fields=fields, tensors=rename(named_tensors(model), [*self.rules, *_COMMON_RULES]))
        for pattern, what in self.dropped.items():
            spec.drop(pattern, what)
        spec.drop(r"mask_token$", "the mask token, which only pre-training uses")
        spec.fields["patch_size"] = square_side(config.patch_size)
        spec.fields["intermediate_size"] = len(spec.tensors["layers.0.mlp.fc1.weight"])
        spec.adopt_classifier(label_names(model.config))
        return spec

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        return self.run(self.encoder(model), pixel_values).last_hidden_state
