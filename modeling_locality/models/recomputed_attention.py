"""Attention with the Gaussian bias on a GPU, keeping only the bias's factors for the backward pass.

The fused kernels take the bias as a mask, and would keep its heads x tokens^2 values for every layer. Here the mask is
built for a few images at a time, and built again in the backward pass. That costs one more attention forward.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .gaussian_bias import Gaussian

MASK_VALUES_AT_ONCE = 2**26

# From queries, keys, values and an additive mask to (batch, tokens, heads, d).
MaskedAttention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def recomputed_attention(
    attention: MaskedAttention, query: Tensor, key: Tensor, value: Tensor, gaussian: Gaussian, has_dropout: bool
) -> Tensor:
    def attend(query: Tensor, key: Tensor, value: Tensor, *parts: Tensor) -> Tensor:
        return attention(query, key, value, Gaussian(*parts).mask(query.dtype))

    heads, tokens = query.shape[1:3]
    images = max(1, MASK_VALUES_AT_ONCE // (heads * tokens**2))
    per_image = (query, key, value, gaussian.strength, gaussian.row_rate, gaussian.column_rate)
    offsets = (gaussian.row_offsets, gaussian.column_offsets)
    outputs = [
        checkpoint(attend, *group, *offsets, use_reentrant=False, preserve_rng_state=has_dropout)
        for group in zip(*(tensor.split(images) for tensor in per_image), strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
