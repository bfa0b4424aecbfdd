"""The registry of the supported families of vision transformers."""

from torch import nn

from ..core.errors import UserError
from .families import clip, dino, locality, locat, swin, timm_vit, vit
from .family import Family

# A model belongs to the first family that claims it, so a narrow family must come before a broader one.
FAMILIES: list[Family] = [
    locality.LocalityViTFamily(),
    locality.LocalitySwinFamily(),
    locat.LocAtFamily(),
    timm_vit.TimmFamily(),
    vit.ViTFamily(),
    vit.DeiTFamily(),
    vit.MAEFamily(),
    dino.Dinov2Family(),
    dino.Dinov3Family(),
    clip.CLIPFamily(),
    clip.SiglipFamily(),
    swin.SwinFamily(),
]


def find_family(model: nn.Module) -> Family:
    """Return the model's family. A model that none claims gets the base class, which can analyse but not convert it."""
    return next((family for family in FAMILIES if family.owns(model)), Family())


def require_family(model: nn.Module) -> Family:
    """Return the family of a model that is to be converted."""
    family = find_family(model)
    if type(family).spec is Family.spec:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise UserError(
            f"Cannot convert a {kind} model: it is not a vision transformer of a supported family. "
            f"The families are {', '.join(known.name for known in FAMILIES)}."
        )
    return family
