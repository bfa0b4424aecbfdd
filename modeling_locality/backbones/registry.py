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
    vit.BeitFamily(),
    dino.Dinov2Family(),
    dino.Dinov3Family(),
    clip.CLIPFamily(),
    clip.SiglipFamily(),
    swin.SwinFamily(),
]


def find_family(model: nn.Module) -> Family | None:
    return next((family for family in FAMILIES if family.owns(model)), None)


def require_family(model: nn.Module, action: str) -> Family:
    """Return the model's family, or raise an error that names the `action`, such as `convert`."""
    family = find_family(model)
    if family is None:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise UserError(
            f"Cannot {action} a {kind} model: it is not a vision transformer of a supported family. "
            f"The families are {', '.join(known.name for known in FAMILIES)}."
        )
    return family
