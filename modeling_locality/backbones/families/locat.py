"""The LocAt authors' checkpoints, which use timm's Hub format with architecture names that timm does not know."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

from ...core.errors import UserError, blaming_input
from ...core.files import WEIGHTS_FILE
from ...models import as_pair
from ...transforms.processors import from_timm_config
from ..compat import optional_file
from ..family import Family
from ..reading import LOAD_ERRORS
from ..spec import ModelSpec, rename, split_packed, square_side
from .timm_vit import TIMM_BLOCK_RULES, timm_class_names, timm_spec

_NUM_HEADS = {"tiny": 3, "small": 6, "base": 12}
_JUMBO_RULES = [
    (r"^norm\.", "jumbo_layernorm."),
    (r"^norm_patches\.", "norm."),
    (r"\.norm3\.", ".jumbo_layernorm."),
    (r"\.ls3\.gamma", ".jumbo_scale.scale"),
]
_SWIN_HEADS = {"tiny": [3, 6, 12, 24], "base": [4, 8, 16, 32]}
_SWIN_RULES = [
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^patch_embed\.norm", "embeddings.norm"),
    (r"^norm\.", "layernorm."),
    (r"^head\.fc", "classifier"),
    (r"relative_position_bias_table", "relative_position_bias.relative_position_bias_table"),
    *TIMM_BLOCK_RULES,
]


class LocAtFamily(Family):
    """These checkpoints are converted as they load, because only the authors' code can run them as they are."""

    name = "LocAt"

    def load(self, location: str, config: Mapping[str, Any]) -> nn.Module | None:
        if "model_type" in config or not str(config.get("architecture")).startswith("locat"):
            return None
        model = _spec(config, _read_tensors(location)).build()
        model.image_processor = from_timm_config(config.get("pretrained_cfg", {}), as_pair(model.config.image_size))
        return model


def _read_tensors(location: str) -> dict[str, Tensor]:
    with blaming_input(f"Cannot load the model {location!r}", *LOAD_ERRORS):
        path = optional_file(location, WEIGHTS_FILE)
        if path:
            return load_file(path)
        return torch.load(cached_file(location, "pytorch_model.bin"), map_location="cpu", weights_only=True)


def _spec(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> ModelSpec:
    """Build the spec of the named architecture. The config's `model_args`, if any, override its sizes."""
    match = re.fullmatch(r"locat(vit|jumbo|swin)_(tiny|small|base)(_rope_mixed)?", config["architecture"])
    if match is None or (match[1], match[2]) == ("swin", "small"):
        raise UserError(f"Cannot convert the architecture {config['architecture']!r}.")
    family, size, has_rope = match.groups()
    cfg = {**config.get("pretrained_cfg", {}), **config}
    if family == "swin":
        return _swin_spec(size, cfg, tensors)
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
    return timm_spec(state, fields, cfg)


def _without_repeated_mlp(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep one copy of the shared Jumbo MLP, which the checkpoint stores under every block."""
    kept: dict[str, Tensor] = {}
    for name, tensor in state.items():
        shared_name = re.sub(r"^blocks\.\d+\.(?=jumbo_mlp)", "", name)
        if not torch.equal(kept.setdefault(shared_name, tensor), tensor):
            raise UserError(f"{name} differs from the Jumbo MLP that all blocks should share.")
    return kept


def _swin_spec(size: str, cfg: Mapping[str, Any], state: Mapping[str, Tensor]) -> ModelSpec:
    arguments = cfg.get("model_args") or {}
    tensors = rename(state, _SWIN_RULES)
    split_packed(tensors, "qkv", ("q_proj", "k_proj", "v_proj"))
    projection = tensors["embeddings.patch_embeddings.projection.weight"]
    heads = arguments.get("num_heads", _SWIN_HEADS[size])
    blocks_by_stage = Counter(int(name.split(".")[1]) for name in tensors if name.endswith(".q_proj.weight"))
    fields = {
        "image_size": arguments.get("img_size", 224),
        "patch_size": square_side(projection.shape[2:]),
        "num_channels": projection.shape[1],
        "embed_dim": len(projection),
        "depths": [blocks_by_stage[stage] for stage in range(len(heads))],
        "num_heads": heads,
        "window_size": arguments.get("window_size", 7),
        "mlp_ratio": len(tensors["layers.0.blocks.0.mlp.fc1.weight"]) / len(projection),
        "use_gaussian_bias": True,
        "pooling": "prr",
    }
    spec = ModelSpec(model_type="locality_swin", fields=fields, tensors=tensors)
    spec.adopt_classifier(timm_class_names(cfg, len(tensors.get("classifier.weight", ()))))
    return spec
