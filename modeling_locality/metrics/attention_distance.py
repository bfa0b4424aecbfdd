"""Mean attention distance (MAD) and the other metrics of an attention head.

A[p, t] is the attention of query patch p on token t. P is A without the prefix tokens (CLS and registers), with each
row renormalised to sum to 1. Each metric is a mean over the query patches p:

    mad_pixels        sum over patches t of P[p, t] * distance(p, t)
    mad               mad_pixels / the distance between opposite corner patches
    entropy           -(sum over patches t of P[p, t] * ln P[p, t]) / ln(number of patches)
    self_attention    A[p, p]
    prefix_attention  sum over prefix tokens t of A[p, t]
    raw_mad           mad with A in place of P, so a head that attends only to CLS has 0
"""

import math

import torch
from torch import Tensor

from .layout import TokenLayout

HEAD_METRICS = ("mad", "mad_pixels", "entropy", "self_attention", "prefix_attention", "raw_mad")
_MIN_LOGIT = -60.0  # relative to the row's maximum; lower ones would give 0 * inf, or denormals, which are slow


def logits_of(probabilities: Tensor) -> Tensor:
    """Return logits whose softmax is `probabilities`. Zeros become equal, very low logits instead of -inf."""
    return probabilities.detach().float().clamp_min(torch.finfo(torch.float32).tiny).log_()


def attention_sums(logits: Tensor, layout: TokenLayout, start: int = 0, renormalize: bool = True) -> Tensor:
    """Sum each metric over some query patches, and return (images, heads, len(HEAD_METRICS)).

    Args:
        logits: (images, windows, heads, queries, keys) float32, for the query patches from `start` on. They are
            overwritten, which saves memory.
        renormalize: With False, distance and entropy use the raw attention, as the probing-vits project does.
    """
    queries = slice(start, start + logits.shape[-2])
    distances = layout.distances[:, None, queries].to(logits.device)
    prefix_logits = logits[..., : layout.num_prefix]
    patch_logits = logits[..., layout.num_prefix :]
    is_patch = (layout.members >= 0).to(logits.device)  # False for the padding in Swin's windows
    if layout.window is not None:
        patch_logits.masked_fill_(~is_patch[:, None, None, :], -torch.inf)

    # P = weights / total is a softmax over the patches alone, so it stays finite when all attention is on CLS.
    peak = patch_logits.amax(-1, keepdim=True)
    log_weights = patch_logits.sub_(peak).clamp_min_(_MIN_LOGIT)
    weights = log_weights.exp()
    total = weights.sum(-1)
    # A = P * patch_share, where patch_share is the part of a query's attention that goes to patches.
    log_odds = total.log() + peak.squeeze(-1) - prefix_logits.logsumexp(-1)
    patch_share = log_odds.sigmoid()
    prefix_attention = (-log_odds).sigmoid()

    self_attention = weights[..., queries].diagonal(dim1=-2, dim2=-1) / total * patch_share
    entropy = (total.log() - log_weights.mul_(weights).sum(-1) / total).clamp_min_(0)
    distance = weights.mul_(distances).sum(-1) / total
    raw_distance = distance * patch_share
    if not renormalize:
        distance = raw_distance
        entropy = entropy * patch_share - torch.xlogy(patch_share, patch_share)
    entropy = entropy / (math.log(layout.num_patches) or 1.0)
    diagonal = layout.diagonal or 1.0
    metrics = [distance / diagonal, distance, entropy, self_attention, prefix_attention, raw_distance / diagonal]
    return (torch.stack(metrics, dim=-1) * is_patch[:, None, queries, None]).sum((1, 3))
