"""The LocAt authors' checkpoints: timm's Hub format, under architecture names that timm does not know."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from .from_swin import import_locat_swin
from .from_timm import import_timm_tensors
from .imported import Imported, rename

_NUM_HEADS = {"tiny": 3, "small": 6, "base": 12}
_JUMBO_RULES = [
    (r"^norm\.", "jumbo_layernorm."),
    (r"^norm_patches\.", "norm."),
    (r"\.norm3\.", ".jumbo_layernorm."),
    (r"\.ls3\.gamma", ".jumbo_scale.scale"),
]


def import_locat(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Imported:
    """`model_args`, where present, overrides the named architecture's sizes."""
    match = re.fullmatch(r"locat(vit|jumbo|swin)_(tiny|small|base)(_rope_mixed)?", config["architecture"])
    if match is None or (match[1], match[2]) == ("swin", "small"):
        raise UserError(f"Cannot convert the architecture {config['architecture']!r}.")
    family, size, has_rope = match.groups()
    cfg = {**config.get("pretrained_cfg", {}), **config}
    if family == "swin":
        return import_locat_swin(size, cfg, tensors)
    arguments = config.get("model_args") or {}
    state = dict(tensors)
    fields = {
        "num_attention_heads": arguments.get("num_heads", _NUM_HEADS[size]),
        "image_size": arguments.get("img_size", 224),
        "pooling": "prr",
    }
    if has_rope:
        fields["position_embedding_type"] = "rope"
        state = rename(state, [(r"\.gamma_(\d)", r".ls\1.gamma")])
        for index, frequencies in enumerate(state.pop("rope.freqs").unbind(1)):
            state[f"blocks.{index}.attn.rope.frequencies"] = frequencies
    if family == "jumbo":
        fields |= {"num_jumbo_tokens": state["cls_token"].shape[1], "layerscale_value": 1e-4}
        state = rename(_without_repeated_mlp(state), _JUMBO_RULES)
    return import_timm_tensors(state, fields, cfg)


def _without_repeated_mlp(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The shared Jumbo MLP is stored again under every block."""
    kept: dict[str, Tensor] = {}
    for name, tensor in state.items():
        if not torch.equal(kept.setdefault(re.sub(r"^blocks\.\d+\.(?=jumbo_mlp)", "", name), tensor), tensor):
            raise UserError(f"{name} differs from the Jumbo MLP that all blocks should share.")
    return kept
