"""The config fields and tensor names, in memory, that transformers' ViTs have in common."""

from collections.abc import Mapping, Sequence

from transformers import PreTrainedModel

from .spec import ModelSpec, label_names, named_tensors, rename, square_side

Rules = Sequence[tuple[str, str]]

_RULES = [
    (r"^encoder\.layers?\.", "layers."),
    (r"patch_embeddings\.projection", "projection"),
    # The names in transformers 5.17
    (r"attention\.attention\.(q|k|v)(uery|ey|alue)\.", r"attention.\1_proj."),
    (r"attention\.output\.dense", "attention.o_proj"),
]
# CLIP's and SigLIP's
TOWER_RULES = [
    (r"^vision_model\.", ""),
    (r"patch_embedding", "projection"),
    (r"position_embedding\.weight", "position_embeddings"),
    (r"^post_layernorm", "layernorm"),
    (r"self_attn", "attention"),
    (r"out_proj", "o_proj"),
    (r"\.layer_norm1", ".layernorm_before"),
    (r"\.layer_norm2", ".layernorm_after"),
]
TEXT_TOWER = {r"^(text_model|text_projection|logit_scale|logit_bias)": "the text tower"}
# DINOv2's and DINOv3's
DINO_RULES = [
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"layer_scale1\.lambda1", "attention_scale.scale"),
    (r"layer_scale2\.lambda1", "mlp_scale.scale"),
    (r"gate_proj", "gate"),
    (r"up_proj", "fc1"),
    (r"down_proj", "fc2"),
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
        spec.drop(pattern, what)

    spec.fields = {name: getattr(config, name) for name in _SHARED_FIELDS if hasattr(config, name)}
    spec.fields["patch_size"] = square_side(config.patch_size)
    spec.fields["intermediate_size"] = len(spec.tensors["layers.0.mlp.fc1.weight"])
    spec.adopt_classifier(label_names(model.config))
    return spec
