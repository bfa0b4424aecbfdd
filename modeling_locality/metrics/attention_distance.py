"""Per-head statistics of one layer's attention.

With A a head's probabilities and Ã those restricted to patch keys and renormalised, averaged over patch queries p:

    mad_pixels        sum_t Ã[p, t] * distance(p, t)
    mad               mad_pixels / the distance between opposite corner patches
    entropy           H(Ã[p, :]) / ln(number of patches)
    self_attention    A[p, p]
    prefix_attention  the sum of A[p, :] over prefix keys
    raw_mad           mad with A's own patch entries in place of Ã, so that a head that stares at CLS has 0
"""

import math

import torch
from torch import Tensor

from .layout import TokenLayout

HEAD_METRICS = ("mad", "mad_pixels", "entropy", "self_attention", "prefix_attention", "raw_mad")
_FLOOR = -60.0  # on logits below their row's peak: keeps 0 * inf and slow denormals out of the sums


def logits_of(probabilities: Tensor) -> Tensor:
    """Logits that give these probabilities. A row with nothing on any patch comes out uniform over the patches."""
    return probabilities.detach().float().clamp_min(torch.finfo(torch.float32).tiny).log_()


def attention_sums(logits: Tensor, layout: TokenLayout, start: int = 0, renormalize: bool = True) -> Tensor:
    """Sum the statistics over some patch queries. Sums over all of them, divided by their number, are the metrics.

    Args:
        logits: (images, windows, heads, queries, keys) float32 for the patch queries from `start` on. Overwritten.
        renormalize: With False, distance and entropy use A's own patch entries, as probing-vits does.

    Returns:
        (images, heads, len(HEAD_METRICS)).
    """
    queries = slice(start, start + logits.shape[-2])
    prefix, patches = logits[..., : layout.num_prefix], logits[..., layout.num_prefix :]
    is_real = (layout.members >= 0).to(logits.device)
    if layout.window is not None:
        patches.masked_fill_(~is_real[:, None, None, :], -torch.inf)
    # The softmax is over patch logits alone, so it stays finite when a row's whole mass is on prefix keys.
    peak = patches.amax(-1, keepdim=True)
    shifted = patches.sub_(peak).clamp_min_(_FLOOR)
    weights = shifted.exp()
    total = weights.sum(-1)
    log_total = total.log()
    log_odds = log_total + peak.squeeze(-1) - prefix.logsumexp(-1)  # of patch keys against prefix keys
    on_patches = log_odds.sigmoid()

    own = weights[..., queries].diagonal(dim1=-2, dim2=-1) / total * on_patches
    entropy = (log_total - shifted.mul_(weights).sum(-1) / total).clamp_min_(0)
    distance = weights.mul_(layout.distances[:, None, queries].to(logits.device)).sum(-1) / total
    raw_distance = distance * on_patches
    if not renormalize:
        distance, entropy = raw_distance, entropy * on_patches - torch.xlogy(on_patches, on_patches)
    entropy = entropy / (math.log(layout.num_patches) or 1.0)
    diagonal, on_prefix = layout.diagonal or 1.0, (-log_odds).sigmoid()
    rows = torch.stack([distance / diagonal, distance, entropy, own, on_prefix, raw_distance / diagonal], dim=-1)
    return (rows * is_real[:, None, queries, None]).sum((1, 3))
