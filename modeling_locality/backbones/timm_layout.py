"""Builds a spec from a state dict with timm's tensor names, which the LocAt authors' checkpoints use too."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .spec import ModelSpec, rename, split_packed, square_side

TIMM_BLOCK_RULES = [
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"\.attn\.proj", ".attn.o_proj"),
    (r"\.attn\.", ".attention."),
    (r"\.ls1\.gamma", ".attention_scale.scale"),
    (r"\.ls2\.gamma", ".mlp_scale.scale"),
    (r"gaug\.log_var", "gaussian.variance"),
    (r"gaug\.log_alpha", "gaussian.strength"),
]
_RULES = [
    (r"^blocks\.", "layers."),
    (r"^patch_embed\.proj", "embeddings.projection"),
    (r"^cls_token", "embeddings.cls_token"),
    (r"^(reg|dist)_token", "embeddings.register_tokens"),
    (r"^pos_embed", "embeddings.position_embeddings"),
    (r"^norm_pre", "embeddings.layernorm"),
    (r"^(fc_)?norm\.", "layernorm."),
    (r"^attn_pool\.(mlp\.)?", "pooler."),
    (r"^pooler\.latent", "pooler.probe"),
    (r"^pooler\.q\.", "pooler.q_proj."),
    (r"^pooler\.proj", "pooler.o_proj"),
    (r"^pooler\.norm", "pooler.layernorm"),
    (r"^head\.", "classifier."),
    *TIMM_BLOCK_RULES,
]


def timm_class_names(pretrained_cfg: Mapping[str, Any], count: int) -> list[str]:
    """Return the class names stored with a timm checkpoint, or else those of the ImageNet subset of that size."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    names = pretrained_cfg.get("label_names") or ()
    if len(names) == count:
        descriptions = pretrained_cfg.get("label_descriptions") or {}
        return [str(descriptions.get(name, name)) for name in names]
    subset = infer_imagenet_subset({"num_classes": count})
    if subset and pretrained_cfg.get("num_classes") == count:
        return ImageNetInfo(subset).label_descriptions(detailed=False)
    return [f"LABEL_{index}" for index in range(count)]


def timm_spec(state: Mapping[str, Tensor], fields: dict[str, Any], cfg: Mapping[str, Any]) -> ModelSpec:
    """Infer the config from the tensors. `fields` adds what they cannot show, such as the number of heads."""
    tensors = rename(state, _RULES)
    split_packed(tensors, "qkv", ("q_proj", "k_proj", "v_proj"))
    split_packed(tensors, "kv", ("k_proj", "v_proj"))
    if fields.get("use_swiglu_ffn"):
        split_packed(tensors, "fc1", ("gate", "fc1"))
    projection = tensors["embeddings.projection.weight"]
    tensors.setdefault("embeddings.projection.bias", torch.zeros(len(projection)))
    registers = tensors.get("embeddings.register_tokens")
    inferred = {
        "hidden_size": len(projection),
        "num_channels": projection.shape[1],
        "patch_size": square_side(projection.shape[2:]),
        "num_hidden_layers": sum(name.endswith(".attention.q_proj.weight") for name in tensors),
        "intermediate_size": len(tensors["layers.0.mlp.fc1.weight"]),
        "qkv_bias": "layers.0.attention.q_proj.bias" in tensors,
        "num_register_tokens": 0 if registers is None else registers.shape[1],
        "use_gaussian_bias": "layers.0.attention.gaussian.variance.weight" in tensors,
        "use_cls_token": "embeddings.cls_token" in tensors,
        "use_qk_norm": "layers.0.attention.q_norm.weight" in tensors,
        "normalize_after_pooling": "fc_norm.weight" in state,
        "use_pre_layernorm": "embeddings.layernorm.weight" in tensors,
        "layerscale_value": 1e-5 if "layers.0.mlp_scale.scale" in tensors else None,
        "position_embedding_type": "learned" if "embeddings.position_embeddings" in tensors else "none",
        "register_position_embeddings": "embeddings.position_embeddings" in tensors,
        "interpolate_antialias": True,
    }
    spec = ModelSpec(fields=inferred | fields, tensors=tensors)
    spec.adopt_classifier(timm_class_names(cfg, len(tensors.get("classifier.weight", ()))))
    if "head_dist.weight" in tensors:
        spec.join_distilled_classifiers("head_dist")
    return spec
