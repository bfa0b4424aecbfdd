"""A tiny random model of every family."""

from typing import NamedTuple

import timm
import transformers as hf

from modeling_locality import LocalitySwinConfig, LocalitySwinModel
from tests.support.models import LOCAT, SIZES, tiny

WIDE = {"intermediate_size": 32, **SIZES}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}


class Example(NamedTuple):
    make: object
    num_prefix: int
    converts: bool = True


EXAMPLES = {
    "locality ViT": Example(lambda: tiny(**LOCAT, num_register_tokens=2), 3),
    "locality Swin": Example(lambda: LocalitySwinModel(LocalitySwinConfig(**SWIN, **LOCAT)), 0),
    "LocAt": Example(lambda: timm.create_model("vit_tiny_patch16_224", **TIMM, num_classes=3), 1),
    "timm's ViTs": Example(lambda: timm.create_model("vit_tiny_patch16_224", **TIMM, num_classes=3), 1),
    "ViT": Example(lambda: hf.ViTForImageClassification(hf.ViTConfig(**WIDE)), 1),
    "distilled DeiT": Example(lambda: hf.DeiTModel(hf.DeiTConfig(**WIDE)), 2),
    "MAE": Example(lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**WIDE)), 1),
    "BEiT": Example(lambda: hf.BeitModel(hf.BeitConfig(**WIDE)), 1, converts=False),
    "DINOv2": Example(lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**SIZES)), 5),
    "DINOv3": Example(lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**WIDE, num_register_tokens=2)), 3),
    "CLIP": Example(lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=WIDE)), 1),
    "SigLIP": Example(lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=WIDE)), 0),
    "Swin": Example(lambda: hf.SwinModel(hf.SwinConfig(**SWIN)), 0),
}
