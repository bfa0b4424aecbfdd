"""The config fields and tensor names, in memory, that transformers' ViTs have in common."""

import re
from collections.abc import Mapping, Sequence

from transformers import PreTrainedModel

from .spec import ModelSpec, label_names, named_tensors, rename, square_side

Rules = Sequence[tuple[str, str]]

_RULES = [
    (r"^encoder\.layers?\.", "layers."),
    (r"patch_embeddings\.projection", "projection"),
]
_SHARED_FIELDS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps", "image_size"),
    *("num_channels", "qkv_bias", "hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"),
    *("layerscale_value", "use_swiglu_ffn", "num_register_tokens"),
)


def transformers_spec(model: PreTrainedModel, rules: Rules = (), dropped: Mapping[str, str] | None = None) -> ModelSpec:
    """Express a ViT of transformers in our names.

    Args:
        rules: The family's own (pattern, replacement) pairs, which apply before the common ones.
        dropped: Patterns of the tensors that our model has no place for, each with what they are.
    """
    config = getattr(model.config, "vision_config", model.config)
    spec = ModelSpec(fields={}, tensors=rename(named_tensors(model), [*rules, *_RULES]))
    for pattern, what in {**(dropped or {}), r"mask_token$": "the mask token, which only pre-training uses"}.items():
        names = [name for name in spec.tensors if re.search(pattern, name)]
        if names:
            spec.notes.append(f"Dropped {what}.")
        for name in names:
            del spec.tensors[name]

    spec.fields = {name: getattr(config, name) for name in _SHARED_FIELDS if hasattr(config, name)}
    spec.fields["patch_size"] = square_side(config.patch_size)
    spec.fields["intermediate_size"] = len(spec.tensors["layers.0.mlp.fc1.weight"])
    spec.adopt_classifier(label_names(config))
    return spec
