"""The interface of a family of vision transformers, and the base class of those that transformers implements.

A new family is one subclass in `families/` and one line in `registry.py`. A model of no family can still be analysed.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.backbone_utils import BackboneMixin

from ..models import LocalityImageProcessor, as_pair
from .backbone import Backbone
from .reading import stored_processor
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


class Family:
    """Knows how a family's checkpoints load, where its blocks are, and how its tensors map to ours."""

    name = "unknown"  # the family's name in messages
    gains_from_readout = False  # whether a pretrained model of this family gained from a readout in docs/convert.md
    checks_at_config_size = True  # whether a conversion is checked at the config's image size, and not the processor's

    def converts(self, model: nn.Module) -> bool:
        """Return whether `convert` takes this kind of model. It may still find a variation that our model lacks."""
        return type(self).spec is not Family.spec

    def load(self, location: str, config: Mapping[str, Any]) -> nn.Module | None:
        """Load a folder or Hub repository whose `config.json` holds `config`. Return None if it is another family's."""
        return None

    def owns(self, model: nn.Module) -> bool:
        """Return whether `model` is of this family. It may be a bare encoder, or have a task head or a text tower."""
        return False

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor | None:
        """Return the preprocessing that comes with `model`, if any. `location` is empty for a model made in memory."""
        return stored_processor(location)

    def encoder(self, model: nn.Module) -> nn.Module:
        """Return the part of the model that takes `pixel_values`: its vision tower, if it has one."""
        return model.get_encoder("image") if isinstance(model, PreTrainedModel) else model

    def run(self, encoder: nn.Module, pixel_values: Tensor) -> Any:
        """Call the encoder, allowing any image size where it has a flag for that."""
        if not isinstance(encoder, PreTrainedModel):
            return encoder(pixel_values)
        flags = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
        if "interpolate_pos_encoding" in inspect.signature(encoder.forward).parameters:
            flags["interpolate_pos_encoding"] = True
        return encoder(pixel_values, **flags)

    def backbone(self, model: nn.Module) -> Backbone | None:
        """Describe the model's encoder for hooks, or return None to have a forward pass work that out."""
        return None

    def convertible_part(self, model: nn.Module) -> nn.Module:
        """Return the model, or only its vision tower if the rest is of another kind, as in LLaVA."""
        return model

    def spec(self, model: nn.Module) -> ModelSpec:
        """Express `model` in our config fields and tensor names."""
        raise NotImplementedError

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        """Return the tokens after the final LayerNorm, which a converted copy must reproduce."""
        raise NotImplementedError

    def pooled_outputs(self, model: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
        """Return an encoder's per-image vectors, under the names that they have in a converted copy's output."""
        backbone = self.backbone(model)
        assert backbone is not None
        return {"pooler_output": backbone.pooled(pixel_values)}


class TransformersFamily(Family):
    """A family whose models load with `from_pretrained` and use transformers' attention registry."""

    model_types: tuple[str, ...]  # the `model_type` of each of the family's bare vision encoders
    num_class_tokens = 1  # the number of prefix tokens, not counting registers
    pools_cls = False  # whether CLS replaces the encoder's own pooler, a tanh layer that checkpoints often lack
    rules: Rules = ()  # the family's own rules for renaming tensors, which apply before the common ones
    dropped: Mapping[str, str] = {}  # a pattern for each group of tensors that our model lacks, and its description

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
        num_prefix = self.num_class_tokens + getattr(encoder.config, "num_register_tokens", 0)
        layers = [module for module in encoder.modules() if isinstance(module, GradientCheckpointingLayer)]
        projection = next(module for module in encoder.modules() if isinstance(module, nn.Conv2d))
        norms = [getattr(encoder, name, None) for name in ("layernorm", "post_layernorm", "norm")]

        def pooled(pixel_values: Tensor) -> Tensor:
            outputs = self.run(encoder, pixel_values)
            if not self.pools_cls and outputs.get("pooler_output") is not None:
                return outputs.pooler_output
            return outputs.last_hidden_state[:, 0] if num_prefix else outputs.last_hidden_state.mean(1)

        return Backbone(
            encoder=encoder,
            blocks=[layer for layer in layers if hasattr(layer, "attention") or hasattr(layer, "self_attn")],
            patch_size=as_pair(projection.stride),
            num_channels=projection.in_channels,
            projection=projection,
            num_prefix=num_prefix,
            has_cls=num_prefix > 0,
            pooled=pooled,
            final_norm=next(filter(None, norms), nn.Identity()),
        )

    def convertible_part(self, model: nn.Module) -> nn.Module:
        encoder = self.encoder(model)
        model_type = getattr(getattr(model, "config", None), "model_type", "")
        is_own_model = encoder.config.model_type in (model_type, f"{model_type}_vision_model")
        return model if is_own_model else encoder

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
