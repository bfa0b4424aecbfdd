"""Measures the token norms of a block's output, and finds the high-norm outlier patches that registers remove."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.errors import UserError
from .layout import TokenLayout

FEW_OUTLIERS = 0.002  # with a smaller share of outlier patches, adding registers is not worthwhile


@dataclass(frozen=True)
class OutlierRule:
    """A patch is an outlier above `ratio` times its image's median patch norm, or above `threshold` if that is set."""

    ratio: float = 3.0
    threshold: float | None = None

    def __post_init__(self) -> None:
        if not self.ratio > 1 or (self.threshold is not None and not self.threshold > 0):
            raise UserError("`outlier_ratio` must be above 1, and `outlier_threshold` above 0.")

    def __call__(self, patch_norms: Tensor) -> Tensor:
        """Return which of the (images, patches) norms are outliers."""
        if self.threshold is not None:
            return patch_norms > self.threshold
        return patch_norms > self.ratio * patch_norms.quantile(0.5, dim=1, keepdim=True)


def token_norms(hidden_states: Tensor) -> Tensor:
    return torch.linalg.vector_norm(hidden_states.detach().float(), dim=-1)


def token_statistics(hidden_states: Tensor, layout: TokenLayout, rule: OutlierRule) -> dict[str, Tensor]:
    """Return each image's norm statistics. The (images, tokens, width) states are from before the final LayerNorm."""
    layout.require_tokens(hidden_states.shape[1])
    states = hidden_states.detach().float()
    norms = token_norms(states)
    patch_norms = norms[:, layout.num_prefix :]
    statistics = {
        "outlier_fraction": rule(patch_norms).float().mean(1),
        "median_patch_norm": patch_norms.quantile(0.5, dim=1),
        "max_patch_norm": patch_norms.amax(1),
        "prefix_norms": norms[:, : layout.num_prefix],
    }
    if layout.has_cls:
        along_cls = (states[:, layout.num_prefix :] @ F.normalize(states[:, 0], dim=-1).unsqueeze(-1)).squeeze(-1)
        statistics["cls_patch_cosine"] = (along_cls / patch_norms.clamp_min(1e-12)).mean(1)
    return statistics
