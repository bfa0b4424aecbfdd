"""What must be known about a model to observe it: its blocks, its prefix tokens, and how to run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from ..conversion.pretrained import timm_model
from ..errors import UserError


@dataclass(frozen=True)
class _Family:
    num_prefix: Callable[[Any], int]
    needs_resize_flag: bool = False  # it takes other image sizes only with `interpolate_pos_encoding=True`
    pools_cls: bool = False  # its own pooler is a tanh layer that checkpoints often lack


_FAMILIES = {
    "locality_vit": _Family(lambda config: config.num_prefix_tokens),
    "locality_swin": _Family(lambda _: 0),
    "vit": _Family(lambda _: 1, needs_resize_flag=True, pools_cls=True),
    "deit": _Family(lambda _: 2, needs_resize_flag=True, pools_cls=True),
    "beit": _Family(lambda _: 1),
    "dinov2": _Family(lambda _: 1),
    "dinov2_with_registers": _Family(lambda config: 1 + config.num_register_tokens),
    "dinov3_vit": _Family(lambda config: 1 + config.num_register_tokens),
    "clip_vision_model": _Family(lambda _: 1, needs_resize_flag=True),
    "siglip_vision_model": _Family(lambda _: 0, needs_resize_flag=True),
    "swin": _Family(lambda _: 0, needs_resize_flag=True),
}


@dataclass(kw_only=True)
class Subject:
    """An encoder under observation.

    Attributes:
        projection: The convolution that cuts the image into patches.
        pooled: Runs the encoder and returns one vector per image.
        config: The config whose attention backend is swapped; None for timm, which has no such switch.
    """

    encoder: nn.Module
    blocks: list[nn.Module]
    projection: nn.Conv2d
    num_prefix: int
    has_cls: bool
    pooled: Callable[[Tensor], Tensor]
    config: Any = None
    is_windowed: bool = False


def find_subject(model: Any) -> Subject:
    if (inner := timm_model(model)) is not None:
        return _timm_subject(inner)
    encoder = next(filter(_is_known_encoder, model.modules()), None)
    if encoder is None:
        raise _refusal(getattr(getattr(model, "config", None), "model_type", type(model).__name__))
    family = _FAMILIES[encoder.config.model_type]
    layers = [module for module in encoder.modules() if isinstance(module, GradientCheckpointingLayer)]

    def pooled(pixel_values: Tensor) -> Tensor:
        flags = {"interpolate_pos_encoding": True} if family.needs_resize_flag else {}
        outputs = encoder(pixel_values, output_attentions=False, output_hidden_states=False, return_dict=True, **flags)
        if not family.pools_cls and getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output
        return outputs.last_hidden_state[:, 0] if num_prefix else outputs.last_hidden_state.mean(1)

    num_prefix = family.num_prefix(encoder.config)
    return Subject(
        encoder=encoder,
        blocks=[layer for layer in layers if hasattr(layer, "attention") or hasattr(layer, "self_attn")],
        projection=next(module for module in encoder.modules() if isinstance(module, nn.Conv2d)),
        num_prefix=num_prefix,
        has_cls=num_prefix > 0,
        pooled=pooled,
        config=encoder.config,
        is_windowed=encoder.config.model_type.endswith("swin"),
    )


def _is_known_encoder(module: Any) -> bool:
    """The bare vision encoder, under any task head or beside a text tower."""
    is_model = isinstance(module, PreTrainedModel) and not isinstance(module, BackboneMixin)
    return is_model and module.config.model_type in _FAMILIES and hasattr(module, "embeddings")


def _timm_subject(model: Any) -> Subject:
    from timm.layers import PatchEmbed

    blocks = list(getattr(model, "blocks", ()))
    is_plain = isinstance(getattr(model, "patch_embed", None), PatchEmbed) and hasattr(model, "num_prefix_tokens")
    if not is_plain or not blocks or not all(hasattr(getattr(block, "attn", None), "fused_attn") for block in blocks):
        raise _refusal(f"timm {type(model).__name__}")
    return Subject(
        encoder=model,
        blocks=blocks,
        projection=model.patch_embed.proj,
        num_prefix=model.num_prefix_tokens,
        has_cls=getattr(model, "cls_token", None) is not None,
        pooled=lambda pixel_values: _timm_pooled(model, pixel_values),
    )


def _timm_pooled(model: Any, pixel_values: Tensor) -> Tensor:
    pooled = model.forward_head(model.forward_features(pixel_values), pre_logits=True)
    return pooled if pooled.ndim == 2 else pooled[:, 0]


def _refusal(kind: str) -> UserError:
    return UserError(
        f"Cannot observe a {kind} model: it has no attention over a patch grid in a layout that is known here. "
        "Supported are ViT, DeiT, BEiT, DINOv2, DINOv3, CLIP, SigLIP, Swin, timm's ViTs and the locality models."
    )
