"""Chooses a path for attention that is faster, or needs less memory, than SDPA with the whole mask."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..models.locality_base import Gaussian, LocalityAttention
from .lean_attention import LeanGaussianAttention, is_short

MASK_VALUES_AT_ONCE = 2**26
SCORES_AT_ONCE = 2**21
_MAX_TRAINED_TOKENS = 1100  # Up to here, the kept probabilities at most double a block's activations.
_MAX_TOKENS = 5000


def fast_attention(
    module: LocalityAttention, query: Tensor, key: Tensor, value: Tensor, gaussian: Gaussian | None, dropout: float
) -> Tensor | None:
    """Return attention's (batch, tokens, heads, d) output, or None where the model's own code is the best path."""
    if gaussian is None:
        if _on_cpu(query) and query.dtype == torch.bfloat16:
            return _bfloat16_attention(module, query, key, value, dropout)
        return None
    if _is_traced():
        return None
    if _on_cpu(query) and not dropout:
        with torch.autocast("cpu", enabled=False):
            return LeanGaussianAttention.apply(query, key, value, module.scaling, *gaussian)
    if is_short(query):
        return None
    return _recomputed_attention(module, query, key, value, gaussian, dropout)


def _on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _recomputed_attention(
    module: LocalityAttention, query: Tensor, key: Tensor, value: Tensor, gaussian: Gaussian, dropout: float
) -> Tensor:
    """Build the mask for a few images at a time, and again in the backward pass, so that only its factors are kept.

    A GPU's fused kernels would keep heads x tokens^2 values for every layer. This costs one more forward pass instead.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, *parts: Tensor) -> Tensor:
        return module.attend(query, key, value, None, Gaussian(*parts).mask(query.dtype), eager=False)[0]

    heads, tokens = query.shape[1:3]
    images = max(1, MASK_VALUES_AT_ONCE // (heads * tokens**2))
    per_image = (query, key, value, gaussian.strength, gaussian.row_rate, gaussian.column_rate)
    offsets = (gaussian.row_offsets, gaussian.column_offsets)
    outputs = []
    for group in zip(*(tensor.split(images) for tensor in per_image), strict=True):
        outputs.append(checkpoint(attend, *group, *offsets, use_reentrant=False, preserve_rng_state=dropout > 0))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _bfloat16_attention(
    module: LocalityAttention, query: Tensor, key: Tensor, value: Tensor, dropout: float
) -> Tensor | None:
    """Avoid the CPU's fused kernel in bfloat16: its backward pass is slow, and without AMX so is its forward pass."""
    is_trained = query.requires_grad or key.requires_grad or value.requires_grad
    if not dropout and not _is_traced() and _products_are_faster(query.shape[2], is_trained):
        heads = max(1, SCORES_AT_ONCE // query.shape[2] ** 2)
        groups = [tensor.flatten(0, 1).split(heads) for tensor in (query * module.scaling, key, value)]
        outputs = [(queries @ keys.mT).softmax(-1) @ values for queries, keys, values in zip(*groups, strict=True)]
        return torch.cat(outputs).unflatten(0, query.shape[:2]).transpose(1, 2)
    if not is_trained:
        return None
    with torch.autocast("cpu", enabled=False):
        output, _ = module.attend(query.float(), key.float(), value.float(), None, None, eager=False)
    return output.to(query.dtype)


def _products_are_faster(tokens: int, is_trained: bool) -> bool:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if not capabilities.get("avx512_bf16"):
        return False
    if is_trained:
        return tokens <= _MAX_TRAINED_TOKENS
    return tokens <= _MAX_TOKENS and not capabilities.get("amx_bf16")
