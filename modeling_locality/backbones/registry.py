"""The families of vision transformers that we know."""

from torch import nn

from ..core.errors import UserError
from .families.beit import BeitFamily
from .families.clip import CLIPFamily
from .families.deit import DeiTFamily
from .families.dinov2 import Dinov2Family
from .families.dinov3 import Dinov3Family
from .families.locality import LocalitySwinFamily, LocalityViTFamily
from .families.locat import LocAtFamily
from .families.mae import MAEFamily
from .families.siglip import SiglipFamily
from .families.swin import SwinFamily
from .families.timm_vit import TimmFamily
from .families.vit import ViTFamily
from .family import Family

# The first that owns a model gets it, so a family may stand before a broader one.
FAMILIES: list[Family] = [
    LocalityViTFamily(),
    LocalitySwinFamily(),
    LocAtFamily(),
    TimmFamily(),
    ViTFamily(),
    DeiTFamily(),
    MAEFamily(),
    BeitFamily(),
    Dinov2Family(),
    Dinov3Family(),
    CLIPFamily(),
    SiglipFamily(),
    SwinFamily(),
]


def find_family(model: nn.Module) -> Family | None:
    return next((family for family in FAMILIES if family.owns(model)), None)


def require_family(model: nn.Module, action: str) -> Family:
    """Return the model's family, or refuse the `action`, such as `observe`."""
    family = find_family(model)
    if family is None:
        kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
        raise UserError(
            f"Cannot {action} a {kind} model: it has no attention over a patch grid in a layout that is known here. "
            f"The known families are {', '.join(known.name for known in FAMILIES)}."
        )
    return family
