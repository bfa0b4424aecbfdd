"""Tiny models."""

import torch
from transformers import AutoModelForImageClassification

import modeling_locality as ml
from modeling_locality import LocalityImageProcessor, LocalityViTConfig, LocalityViTForImageClassification

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
SEGMENTER = ml.LocalityViTForSemanticSegmentation
LOCAT = {"use_gaussian_bias": True, "pooling": "prr"}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
VARIANTS = {
    "plain": {},
    "locat": LOCAT,
    "registers": LOCAT | {"num_register_tokens": 3, "register_position_embeddings": True, "image_size": [16, 24]},
    "converted": {"use_swiglu_ffn": True, "use_pre_layernorm": True, "layerscale_value": 0.5, "pooling": "cls_mean"},
    "test-time": {
        "num_register_tokens": 1,
        "register_neurons": [[0, 3]],
        "use_gaussian_bias": True,
        "gaussian_bias_gate": True,
    },
    "rope": LOCAT | {"position_embedding_type": "rope", "num_register_tokens": 1},
    "jumbo": LOCAT | {"num_jumbo_tokens": 3, "num_register_tokens": 2, "layerscale_value": 0.1},
    "jumbo-rope": {"num_jumbo_tokens": 2, "position_embedding_type": "rope"},
    "swin": LOCAT | SWIN,
    "swin-plain": SWIN,
}


def scramble(model, std=0.3):
    """Fresh weights give nearly uniform attention and zero biases, which would hide most mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * std)
    return model.eval()


def tiny_config(**fields):
    return LocalityViTConfig(**(SIZES | {"intermediate_size": 32, "num_labels": 3} | fields))


def tiny(model_class=LocalityViTForImageClassification, **fields):
    return scramble(model_class(tiny_config(**fields)))


def build(variant, auto_class=AutoModelForImageClassification, **fields):
    fields = VARIANTS[variant] | {"num_labels": 3} | fields
    config = ml.LocalitySwinConfig(**fields) if "swin" in variant else tiny_config(**fields)
    return scramble(auto_class.from_config(config), 0.2)


def tiny_processor(size=16):
    return LocalityImageProcessor(size={"height": size, "width": size})


def save(model, folder, processor=None):
    model.save_pretrained(folder)
    (processor or tiny_processor()).save_pretrained(folder)
    return folder


def assert_same_weights(first, second, atol=0.0):
    from safetensors.torch import load_file

    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in (first, second)), atol=atol, rtol=0
    )
