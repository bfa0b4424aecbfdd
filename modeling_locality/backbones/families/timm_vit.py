"""timm's ViTs, either bare or in transformers' `TimmWrapper`. The LocAt family shares their tensor names."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...core.errors import UserError, blaming_input
from ...models import LocalityImageProcessor
from ...transforms.processors import from_timm_config
from ..backbone import Backbone
from ..family import Family
from ..hooks import SdpaHook, using_sdpa
from ..reading import LOAD_ERRORS
from ..spec import ModelSpec, label_names, rename, split_packed, square_side

_POOLINGS = {"token": "cls", "avg": "mean", "prr": "prr", "map": "attention"}
_ACTIVATIONS = {"GELUTanh": "gelu_pytorch_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu", "ReLU": "relu"}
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


class TimmFamily(Family):
    name = "timm's ViTs"

    def load(self, location: str, config: Mapping[str, Any]) -> nn.Module | None:
        if "model_type" in config or "architecture" not in config:
            return None
        import timm

        scheme = "local-dir" if Path(location).is_dir() else "hf-hub"
        with blaming_input(f"Cannot load the model {location!r}", *LOAD_ERRORS):
            return timm.create_model(f"{scheme}:{location}", pretrained=True)

    def owns(self, model: nn.Module) -> bool:
        return any(base.__module__.startswith("timm.") for base in type(_unwrapped(model)).__mro__)

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor:
        return from_timm_config(_pretrained_cfg(model), _fixed_size(model))

    def encoder(self, model: nn.Module) -> nn.Module:
        return _unwrapped(model)

    def backbone(self, model: nn.Module) -> Backbone | None:
        from timm.layers import PatchEmbed

        vit = _unwrapped(model)
        if not (isinstance(getattr(vit, "patch_embed", None), PatchEmbed) and hasattr(vit, "num_prefix_tokens")):
            return None
        fixed_size = _fixed_size(model)

        def pooled(pixel_values: Tensor) -> Tensor:
            if fixed_size:  # timm insists on 384 px for patch 14, though no patch reads the pixels beyond 378.
                height, width = pixel_values.shape[2:]
                pixel_values = F.pad(pixel_values, (0, fixed_size[1] - width, 0, fixed_size[0] - height))
            features = vit.forward_head(vit.forward_features(pixel_values), pre_logits=True)
            if features.ndim == 2:
                return features
            return features[:, vit.num_prefix_tokens :].mean(1) if vit.cls_token is None else features[:, 0]

        # A model has its final LayerNorm either before pooling, as `norm`, or after it, as `fc_norm`.
        final_norm = getattr(vit, "norm", nn.Identity())
        if isinstance(final_norm, nn.Identity):
            final_norm = getattr(vit, "fc_norm", final_norm)
        return Backbone(
            encoder=vit,
            blocks=list(vit.blocks),
            patch_size=vit.patch_embed.proj.stride,
            num_channels=vit.patch_embed.proj.in_channels,
            projection=vit.patch_embed.proj,
            num_prefix=vit.num_prefix_tokens,
            has_cls=getattr(vit, "cls_token", None) is not None,
            pooled=pooled,
            final_norm=final_norm,
            pooling_attention=getattr(vit, "attn_pool", None) and partial(_pooling_attention, vit.attn_pool),
            fixed_size=fixed_size,
            needs_whole_patches=not (fixed_size or vit.patch_embed.dynamic_img_pad),
        )

    def converts(self, model: nn.Module) -> bool:
        return _unsupported_part(_unwrapped(model)) is None

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        vit = _unwrapped(model)
        if unsupported := _unsupported_part(vit):
            raise UserError(f"Cannot convert {unsupported}.")
        cfg = _pretrained_cfg(model)
        if vit is not model and vit.num_classes == model.config.num_labels:
            names = label_names(model.config)
            if names[:1] != ["LABEL_0"]:
                cfg["label_names"] = names
        block = vit.blocks[0]
        default_pool = "avg" if vit.cls_token is None else "token"
        fields = {
            "num_attention_heads": block.attn.num_heads,
            "image_size": list(vit.patch_embed.img_size),
            "layer_norm_eps": block.norm1.eps,
            "hidden_act": _ACTIVATIONS.get(type(block.mlp.act).__name__, "gelu"),
            "use_swiglu_ffn": type(block.mlp).__name__ == "GluMlp",
            "pooling": _POOLINGS[vit.global_pool or default_pool],
        }
        state = dict(vit.state_dict())
        if vit.no_embed_class and "pos_embed" in state:  # Our position table always has a row for CLS.
            state["pos_embed"] = F.pad(state["pos_embed"], (0, 0, int("cls_token" in state), 0))
            fields["register_position_embeddings"] = False
        return timm_spec(state, fields, cfg)

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        return _unwrapped(model).forward_features(pixel_values)

    def pooled_outputs(self, model: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
        if hasattr(_unwrapped(model), "dist_token"):  # Our copy of a DeiT encoder pools CLS, as transformers does.
            return {"pooler_output": self.last_hidden_state(model, pixel_values)[:, 0]}
        return super().pooled_outputs(model, pixel_values)


def _unwrapped(model: nn.Module) -> Any:
    return getattr(model, "timm_model", model)


def _pretrained_cfg(model: nn.Module) -> dict[str, Any]:
    from_wrapper = getattr(getattr(model, "config", None), "pretrained_cfg", None)
    return dict(from_wrapper or getattr(_unwrapped(model), "pretrained_cfg", None) or {})


def _fixed_size(model: nn.Module) -> tuple[int, int] | None:
    embedding: Any = getattr(_unwrapped(model), "patch_embed", None)
    return embedding.img_size if getattr(embedding, "strict_img_size", False) else None


def _pooling_attention(head: nn.Module, tokens: Tensor) -> Tensor:
    weights = []

    def keep_weights(query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None:
        weights.append((query @ key.mT * scaling).softmax(-1))

    with using_sdpa(head), SdpaHook(keep_weights):
        head(tokens)
    return weights[0][:, :, 0]


def _unsupported_part(model: Any) -> str | None:
    """Return what keeps a timm model from being converted, or None if nothing does."""
    from timm.layers import PatchEmbed
    from timm.models.deit import VisionTransformerDistilled
    from timm.models.vision_transformer import Block, VisionTransformer

    is_vit = type(model) in (VisionTransformer, VisionTransformerDistilled)
    if not is_vit or type(model.blocks[0]) is not Block or type(model.patch_embed) is not PatchEmbed:
        return f"timm's {type(model).__name__} with these blocks; only its plain ViT is supported"
    if model.global_pool and model.global_pool not in _POOLINGS:
        return f"a timm ViT with `{model.global_pool}` pooling"
    return None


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
