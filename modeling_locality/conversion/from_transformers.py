"""transformers' ViT, DeiT, DINOv2 and CLIP vision models, by their tensor names in memory."""

import re
from typing import Any

import torch

from ..errors import UserError
from .imported import Imported, label_fields, label_names, named_tensors, rename, square_side

MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers", "clip", "clip_vision_model")

_RULES = [
    (r"^vision_model\.", ""),
    (r"^encoder\.layers?\.", "layers."),
    (r"patch_embeddings\.projection|patch_embedding", "projection"),
    (r"class_embedding", "cls_token"),
    (r"position_embedding\.weight", "position_embeddings"),
    (r"^pre_layrnorm", "embeddings.layernorm"),
    (r"^post_layernorm", "layernorm"),
    (r"self_attn", "attention"),
    (r"out_proj", "o_proj"),
    (r"\.(layer_)?norm1", ".layernorm_before"),
    (r"\.(layer_)?norm2", ".layernorm_after"),
    (r"layer_scale1\.lambda1", "attention_scale.scale"),
    (r"layer_scale2\.lambda1", "mlp_scale.scale"),
    (r"gate_proj", "gate"),
    (r"up_proj", "fc1"),
    (r"down_proj", "fc2"),
]
_DROPPED = {
    r"^pooler\.": "ViT's tanh pooler; `pooler_output` is the normalised CLS token",
    r"^(visual_projection|text_model|text_projection|logit_scale)": "CLIP's projection and any text tower",
    r"mask_token$": "the mask token, which only pre-training uses",
}
_SHARED_FIELDS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps", "image_size"),
    *("num_channels", "qkv_bias", "hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate"),
    *("layerscale_value", "use_swiglu_ffn", "num_register_tokens"),
)


def import_transformers(model: Any) -> Imported:
    config = getattr(model.config, "vision_config", model.config)
    tensors = rename(named_tensors(model), _RULES)
    notes = []
    for pattern, what in _DROPPED.items():
        if dropped := [name for name in tensors if re.search(pattern, name)]:
            notes.append(f"Dropped {what}.")
            tensors = {name: tensor for name, tensor in tensors.items() if name not in dropped}

    fields = {name: getattr(config, name) for name in _SHARED_FIELDS if hasattr(config, name)}
    fields["patch_size"] = square_side(config.patch_size)
    fields["intermediate_size"] = len(tensors["layers.0.mlp.fc1.weight"])
    fields["interpolate_antialias"] = config.model_type == "dinov2_with_registers"
    if not fields.get("num_register_tokens"):
        tensors.pop("embeddings.register_tokens", None)
    is_clip = config.model_type == "clip_vision_model"
    if is_clip:
        fields["use_pre_layernorm"] = True
        notes.append("`last_hidden_state` is after the final LayerNorm, which CLIP applies to CLS alone.")
        tensors["embeddings.cls_token"] = tensors["embeddings.cls_token"].view(1, 1, -1)
        tensors["embeddings.position_embeddings"] = tensors["embeddings.position_embeddings"][None]
        tensors["embeddings.projection.bias"] = torch.zeros(config.hidden_size)

    if "classifier.weight" not in tensors:
        return Imported(fields=fields, tensors=tensors, notes=notes)
    if is_clip:
        raise UserError("Cannot convert CLIP's classifier, which pools before the final LayerNorm. Give its tower.")
    fields |= label_fields(label_names(config)) | {"pooling": "cls" if config.model_type == "vit" else "cls_mean"}
    if config.problem_type == "multi_label_classification":
        notes.append("The source was trained for multiple labels; training it here uses softmax.")
        fields["problem_type"] = config.problem_type
    return Imported(fields=fields, tensors=tensors, task="classification", notes=notes)
