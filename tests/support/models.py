"""Tiny models."""

import torch

import modeling_locality as ml
from modeling_locality import LocalityImageProcessor, LocalityViTConfig, LocalityViTForImageClassification

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
SEGMENTER = ml.LocalityViTForSemanticSegmentation
LOCAT = {"use_gaussian_bias": True, "pooling": "prr"}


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
