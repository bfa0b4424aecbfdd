"""timm's ViTs, bare or in transformers' wrapper."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...core.compat import replaced
from ...core.errors import UserError, blaming_input
from ...core.storage import Json
from ...models import LocalityImageProcessor
from ...transforms.processors import from_timm_config
from ..backbone import AttentionHook, Backbone
from ..family import Family
from ..hooks import SdpaHook
from ..reading import LOAD_ERRORS
from ..spec import ModelSpec, label_names
from ..timm_layout import timm_spec

_POOLINGS = {"token": "cls", "avg": "mean", "prr": "prr", "map": "attention"}
_ACTIVATIONS = {
    "GELU": "gelu",
    "GELUTanh": "gelu_pytorch_tanh",
    "QuickGELU": "quick_gelu",
    "SiLU": "silu",
    "ReLU": "relu",
}


def _timm_model(model: nn.Module) -> Any:
    """The timm model that `model` is or wraps, or None."""
    inner = getattr(model, "timm_model", model)
    return inner if any(base.__module__.startswith("timm.") for base in type(inner).__mro__) else None


def _pretrained_cfg(model: nn.Module) -> Json:
    wrapped = getattr(getattr(model, "config", None), "pretrained_cfg", None)
    return dict(wrapped or getattr(_timm_model(model), "pretrained_cfg", None) or {})


def _fixed_size(model: nn.Module) -> tuple[int, int] | None:
    embedding = getattr(_timm_model(model), "patch_embed", None)
    return getattr(embedding, "img_size", None) if getattr(embedding, "strict_img_size", False) else None


def _final_norm(model: nn.Module) -> nn.Module:
    norms = (getattr(model, name, nn.Identity()) for name in ("norm", "fc_norm"))
    return next((norm for norm in norms if not isinstance(norm, nn.Identity)), nn.Identity())


def _pooling_attention(head: nn.Module, tokens: Tensor) -> Tensor:
    weights = []

    def listen(query: Tensor, key: Tensor, mask: Tensor | None, scaling: float | None) -> None:
        weights.append((query @ key.mT * (scaling or query.shape[-1] ** -0.5)).softmax(-1))

    with replaced(head, "fused_attn", True), SdpaHook(listen):
        head(tokens)
    return weights[0][:, :, 0]


class TimmFamily(Family):
    name = "timm's ViTs"

    def load(self, location: str, config: Json) -> nn.Module | None:
        if "model_type" in config or "architecture" not in config:
            return None
        import timm

        scheme = "local-dir" if Path(location).is_dir() else "hf-hub"
        with blaming_input(f"Cannot load the model {location!r}", *LOAD_ERRORS):
            return timm.create_model(f"{scheme}:{location}", pretrained=True)

    def owns(self, model: nn.Module) -> bool:
        return _timm_model(model) is not None

    def image_processor(self, model: nn.Module, location: str) -> LocalityImageProcessor:
        return from_timm_config(_pretrained_cfg(model), _fixed_size(model))

    def backbone(self, model: nn.Module) -> Backbone:
        from timm.layers import PatchEmbed

        inner = _timm_model(model)
        blocks = list(getattr(inner, "blocks", ()))
        has_grid = isinstance(getattr(inner, "patch_embed", None), PatchEmbed) and hasattr(inner, "num_prefix_tokens")
        can_use_sdpa = all(hasattr(getattr(block, "attn", None), "fused_attn") for block in blocks)
        if not (has_grid and blocks and can_use_sdpa):
            raise UserError(
                f"Cannot observe timm's {type(inner).__name__}: it has no attention over a patch grid in a layout "
                "that is known here."
            )

        def pooled(pixel_values: Tensor) -> Tensor:
            features = inner.forward_head(inner.forward_features(pixel_values), pre_logits=True)
            if features.ndim == 2:
                return features
            return features[:, inner.num_prefix_tokens :].mean(1) if inner.cls_token is None else features[:, 0]

        @contextmanager
        def hook_attention(listener: AttentionHook) -> Iterator[None]:
            with ExitStack() as stack, SdpaHook(listener):
                for block in blocks:
                    stack.enter_context(replaced(block.attn, "fused_attn", True))
                yield

        return Backbone(
            encoder=inner,
            blocks=blocks,
            projection=inner.patch_embed.proj,
            num_prefix=inner.num_prefix_tokens,
            has_cls=getattr(inner, "cls_token", None) is not None,
            pooled=pooled,
            hook_attention=hook_attention,
            final_norm=_final_norm(inner),
            pooling_attention=getattr(inner, "attn_pool", None) and partial(_pooling_attention, inner.attn_pool),
            fixed_size=_fixed_size(model),
            needs_whole_patches=not inner.patch_embed.dynamic_img_pad,
        )

    def converts(self, model: nn.Module) -> bool:
        return _obstacle(_timm_model(model)) is None

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        inner, cfg = _timm_model(model), _pretrained_cfg(model)
        obstacle = _obstacle(inner)
        if obstacle:
            raise UserError(f"Cannot convert {obstacle}.")
        if inner is not model and inner.num_classes == model.config.num_labels:
            names = label_names(model.config)
            if names[:1] != ["LABEL_0"]:
                cfg["label_names"] = names
        block = inner.blocks[0]
        fields = {
            "num_attention_heads": block.attn.num_heads,
            "image_size": list(inner.patch_embed.img_size),
            "layer_norm_eps": block.norm1.eps,
            "hidden_act": _ACTIVATIONS.get(type(block.mlp.act).__name__, "gelu"),
            "use_swiglu_ffn": type(block.mlp).__name__ == "GluMlp",
            "pooling": _POOLINGS[inner.global_pool or ("avg" if inner.cls_token is None else "token")],
        }
        state = dict(inner.state_dict())
        if inner.no_embed_class and "pos_embed" in state:
            state["pos_embed"] = F.pad(state["pos_embed"], (0, 0, int("cls_token" in state), 0))
            fields["register_position_embeddings"] = False
        return timm_spec(state, fields, cfg)

    def last_hidden_state(self, model: nn.Module, pixel_values: Tensor) -> Tensor:
        return _timm_model(model).forward_features(pixel_values)

    def pooled_outputs(self, model: nn.Module, pixel_values: Tensor) -> Mapping[str, Tensor]:
        if hasattr(_timm_model(model), "dist_token"):  # with no classifier, its copy pools CLS as transformers' does
            return {"pooler_output": self.last_hidden_state(model, pixel_values)[:, 0]}
        return super().pooled_outputs(model, pixel_values)


def _obstacle(model: Any) -> str | None:
    """Name what keeps a timm model from being converted."""
    from timm.layers import PatchEmbed
    from timm.models.deit import VisionTransformerDistilled
    from timm.models.vision_transformer import Block, VisionTransformer

    is_vit = type(model) in (VisionTransformer, VisionTransformerDistilled)
    if not is_vit or type(model.blocks[0]) is not Block or type(model.patch_embed) is not PatchEmbed:
        return f"timm's {type(model).__name__} with these blocks; only its plain ViT"
    if model.global_pool and model.global_pool not in _POOLINGS:
        return f"a timm ViT with `{model.global_pool}` pooling"
    return None
