"""transformers' Swin, and the LocAt authors' Swin in timm's layout."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import UserError
from .from_timm import BLOCK_RULES, class_names, split_packed
from .imported import Imported, label_fields, label_names, named_tensors, rename, square_side

_SHARED_FIELDS = (
    *("image_size", "num_channels", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio", "qkv_bias"),
    *("hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "layer_norm_eps"),
)
_TIMM_RULES = [
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^patch_embed\.norm", "embeddings.norm"),
    (r"^norm\.", "layernorm."),
    (r"^head\.fc", "classifier"),
    (r"relative_position_bias_table", "relative_position_bias.relative_position_bias_table"),
    *BLOCK_RULES,
]
_NUM_HEADS = {"tiny": [3, 6, 12, 24], "base": [4, 8, 16, 32]}


def _imported(fields: dict[str, Any], tensors: dict[str, Tensor], names: list[str]) -> Imported:
    task = "classification" if "classifier.weight" in tensors else None
    return Imported(
        model_type="locality_swin", fields=fields | (label_fields(names) if task else {}), tensors=tensors, task=task
    )


def import_swin(model: Any) -> Imported:
    config = model.config
    if config.use_absolute_embeddings:
        raise UserError("Cannot convert a Swin with absolute position embeddings.")
    # transformers halves the grid at the end of a stage, and ours at the start of the next.
    tensors = {
        re.sub(r"(\d+)(?=\.downsample)", lambda stage: str(int(stage[1]) + 1), name.removeprefix("encoder.")): tensor
        for name, tensor in named_tensors(model).items()
    }
    fields = {name: getattr(config, name) for name in _SHARED_FIELDS} | {"patch_size": square_side(config.patch_size)}
    return _imported(fields, tensors, label_names(config))


def import_locat_swin(size: str, cfg: Mapping[str, Any], state: Mapping[str, Tensor]) -> Imported:
    arguments = cfg.get("model_args") or {}
    tensors = rename(state, _TIMM_RULES)
    split_packed(tensors, "qkv", ("q_proj", "k_proj", "v_proj"))
    projection = tensors["embeddings.patch_embeddings.projection.weight"]
    heads = arguments.get("num_heads", _NUM_HEADS[size])
    blocks = [name for name in tensors if name.endswith(".q_proj.weight")]
    fields = {
        "image_size": arguments.get("img_size", 224),
        "patch_size": square_side(projection.shape[2:]),
        "num_channels": projection.shape[1],
        "embed_dim": len(projection),
        "depths": [sum(name.startswith(f"layers.{stage}.") for name in blocks) for stage in range(len(heads))],
        "num_heads": heads,
        "window_size": arguments.get("window_size", 7),
        "mlp_ratio": len(tensors["layers.0.blocks.0.mlp.fc1.weight"]) / len(projection),
        "use_gaussian_bias": True,
        "pooling": "prr",
    }
    return _imported(fields, tensors, class_names(cfg, len(tensors.get("classifier.weight", ()))))
