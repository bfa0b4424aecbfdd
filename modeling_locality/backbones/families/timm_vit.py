"""timm's ViTs, either bare or in transformers' `TimmWrapper`."""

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
from ...models import LocalityImageProcessor
from ...transforms.processors import from_timm_config
from ..backbone import AttentionHook, Backbone
from ..family import Family
from ..hooks import SdpaHook
from ..reading import LOAD_ERRORS
from ..spec import ModelSpec, label_names
from ..timm_layout import timm_spec

_POOLINGS = {"token": "cls", "avg": "mean", "prr": "prr", "map": "attention"}
_ACTIVATIONS = {"GELUTanh": "gelu_pytorch_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu", "ReLU": "relu"}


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

    def backbone(self, model: nn.Module) -> Backbone:
        from timm.layers import PatchEmbed

        vit = _unwrapped(model)
        blocks = list(getattr(vit, "blocks", ()))
        attentions = [getattr(block, "attn", None) for block in blocks]
        has_grid = isinstance(getattr(vit, "patch_embed", None), PatchEmbed) and hasattr(vit, "num_prefix_tokens")
        if not (has_grid and blocks and all(hasattr(attention, "fused_attn") for attention in attentions)):
            raise UserError(f"Cannot analyse timm's {type(vit).__name__}: it is not a ViT with a supported layout.")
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
            blocks=blocks,
            projection=vit.patch_embed.proj,
            num_prefix=vit.num_prefix_tokens,
            has_cls=getattr(vit, "cls_token", None) is not None,
            pooled=pooled,
            hook_attention=partial(_hook_attention, attentions),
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


@contextmanager
def _hook_attention(modules: list[Any], hook: AttentionHook) -> Iterator[None]:
    """Make timm's attention modules call SDPA, and call `hook` before each such call."""
    with ExitStack() as stack, SdpaHook(hook):
        for module in modules:
            stack.enter_context(replaced(module, "fused_attn", True))
        yield


def _pooling_attention(head: nn.Module, tokens: Tensor) -> Tensor:
    weights = []

    def keep_weights(query: Tensor, key: Tensor, mask: Tensor | None, scaling: float | None) -> None:
        weights.append((query @ key.mT * (scaling or query.shape[-1] ** -0.5)).softmax(-1))

    with _hook_attention([head], keep_weights):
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
