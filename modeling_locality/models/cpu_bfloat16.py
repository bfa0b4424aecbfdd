"""Attention in bfloat16 on a CPU that computes in it.

Without AMX, torch's fused kernel gains nothing from bfloat16, and its backward pass gains nothing anywhere. Plain
products, a few heads at a time, take about half as long.
"""

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**21
_MAX_TRAINED_TOKENS = 1100  # the probabilities are kept, and up to here they at most double a block's activations
_MAX_TOKENS = 5000


def products_are_faster(query: Tensor, is_trained: bool) -> bool:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if not capabilities.get("avx512_bf16"):
        return False
    if is_trained:
        return query.shape[2] <= _MAX_TRAINED_TOKENS
    return query.shape[2] <= _MAX_TOKENS and not capabilities.get("amx_bf16")


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """softmax(q k^T * scaling) v, from (batch, heads, tokens, d) to (batch, tokens, heads, d)."""
    heads = max(1, _SCORES_AT_ONCE // query.shape[2] ** 2)
    groups = zip(*(tensor.flatten(0, 1).split(heads) for tensor in (query * scaling, key, value)), strict=True)
    outputs = [(queries @ keys.mT).softmax(-1) @ values for queries, keys, values in groups]
    return torch.cat(outputs).unflatten(0, query.shape[:2]).transpose(1, 2)
