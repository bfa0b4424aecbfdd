# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Attention with LocAt's Gaussian bias: softmax(q k^T / sqrt(d) + bias) v.

Every path here computes that one formula. They differ in speed, and in what they keep for the backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .gaussian_bias import Gaussian
from .lean_attention import LeanGaussianAttention, eager_attention, is_short

GAUSSIAN_FLASH = "gaussian_flash"
MASK_VALUES_AT_ONCE = 2**26


def gaussian_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gaussian: Gaussian,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    implementation: str = "sdpa",
) -> Tensor:
    """Return torch's `scaled_dot_product_attention` with `gaussian.mask()` added, without keeping that mask.

    Args:
        query: (batch, heads, tokens, head_dim).
        key: (batch, heads, tokens, head_dim).
        value: (batch, heads, tokens, value_dim).
        gaussian: What a `GaussianBias` returns for `query`.
        dropout_p: The share of the attention probabilities to drop. Pass 0 outside training.
        scale: The factor on q k^T. The default is 1 / sqrt(head_dim).
        implementation: `"sdpa"` runs anywhere. `"gaussian_flash"` is a fused Triton kernel for CUDA GPUs.

    Returns:
        The (batch, heads, tokens, value_dim) output.
    """
    tensors = (query, key, value)
    if not torch.compiler.is_compiling() and has_torch_function(tensors):  # This is how `analyze` sees the call.
        options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "implementation": implementation}
        return handle_torch_function(gaussian_attention, tensors, *tensors, gaussian, **options)
    if implementation not in ("sdpa", GAUSSIAN_FLASH):
        raise ValueError(f"`implementation` must be sdpa or {GAUSSIAN_FLASH}; got {implementation!r}.")
    if not query.shape[:3] == key.shape[:3] == value.shape[:3] == gaussian.strength[:, :, 0].shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise ValueError(f"Queries, keys, values and Gaussians must share their (batch, heads, tokens); got {shapes}.")
    if scale is None:
        scale = query.shape[3] ** -0.5
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in tensors)

    if implementation == GAUSSIAN_FLASH:
        output, _ = flash_kernel()(None, query, key, value, None, scale, dropout_p, gaussian)
        return output.transpose(1, 2)
    if is_traced():
        return masked_attention(query, key, value, gaussian.mask(query.dtype), dropout_p, scale)
    if _is_under_torch_func(query, key, value, *gaussian):
        return eager_attention(query, key, value, gaussian.mask(query.dtype), dropout_p, scale)[0]
    if query.is_cpu and not dropout_p:
        with torch.autocast("cpu", enabled=False):
            return LeanGaussianAttention.apply(query, key, value, scale, *gaussian).transpose(1, 2)
    if is_short(query):
        return masked_attention(query, key, value, gaussian.mask(query.dtype), dropout_p, scale)
    return _recomputed_attention(query, key, value, gaussian, dropout_p, scale)


def flash_kernel() -> Callable:
    """Return the Triton kernel, which the package registers with transformers. Checkpoints do not carry it."""
    if GAUSSIAN_FLASH not in ALL_ATTENTION_FUNCTIONS:
        raise ValueError(f"`{GAUSSIAN_FLASH}` is not part of a checkpoint. First `import modeling_locality`.")
    return ALL_ATTENTION_FUNCTIONS[GAUSSIAN_FLASH]


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _is_under_torch_func(*tensors: Tensor) -> bool:
    """Say whether a transform such as `torch.func.grad` or `vmap` is at work, which needs plain operations."""
    return any(torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_p: float, scale: float) -> Tensor:
    """Return torch's fused attention with an additive mask, which may need a gradient."""
    trains_inputs = query.requires_grad or key.requires_grad or value.requires_grad
    if mask.requires_grad and not trains_inputs:  # On MPS, the fused kernel has no backward pass for a mask alone.
        return eager_attention(query, key, value, mask, dropout_p, scale)[0]
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, scale=scale)


def _recomputed_attention(
    query: Tensor, key: Tensor, value: Tensor, gaussian: Gaussian, dropout_p: float, scale: float
) -> Tensor:
    """Build the mask for a few images at a time, and again in the backward pass, so that only its factors are kept.

    A GPU's fused kernels would keep heads x tokens^2 values for every layer. This costs one more forward pass instead.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, *parts: Tensor) -> Tensor:
        return masked_attention(query, key, value, Gaussian(*parts).mask(query.dtype), dropout_p, scale)

    heads, tokens = query.shape[1:3]
    images = max(1, MASK_VALUES_AT_ONCE // (heads * tokens**2))
    per_image = (query, key, value, gaussian.strength, gaussian.row_rate, gaussian.column_rate)
    offsets = (gaussian.row_offsets, gaussian.column_offsets)
    outputs = []
    for group in zip(*(tensor.split(images) for tensor in per_image), strict=True):
        outputs.append(checkpoint(attend, *group, *offsets, use_reentrant=False, preserve_rng_state=dropout_p > 0))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
