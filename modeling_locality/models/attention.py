# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The self-attention that the ViT and Swin share, which adds the Gaussian bias where a block has one."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import has_torch_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_base import LocalityConfig
from .gaussian_attention import GAUSSIAN_FLASH, gaussian_attention, is_traced, masked_attention
from .gaussian_bias import Gaussian, GaussianBias, Grid
from .lean_attention import eager_attention

SCORES_AT_ONCE = 2**21
_MAX_TRAINED_TOKENS = 1100  # Up to here, the kept probabilities at most double a block's activations.
_MAX_TOKENS = 5000


def split_heads(tokens: Tensor, num_heads: int) -> Tensor:
    """Turn (batch, tokens, width) into (batch, heads, tokens, head_dim)."""
    return tokens.unflatten(-1, (num_heads, -1)).transpose(1, 2)


def bias_of_block(config: LocalityConfig, block: int, width: int, heads: int, grid: Grid) -> GaussianBias | None:
    """Return the bias of a block, counted from 1, or None if the config gives it none."""
    if block not in config.biased_blocks:
        return None
    return GaussianBias(width // heads, heads, grid, config.gaussian_bias_gate, config.gaussian_bias_gate_scale)


class LocalityAttention(nn.Module):
    """The projections of multi-head attention (arXiv 1706.03762), and the choice of the code that computes it."""

    is_causal = False  # transformers' SDPA function assumes causal attention otherwise.

    def __init__(self, config: LocalityConfig, width: int, num_heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.config = config
        self.num_heads = num_heads
        self.head_dim = width // num_heads
        self.scaling = self.head_dim**-0.5
        self.attention_dropout = config.attention_probs_dropout_prob
        self.q_proj = nn.Linear(width, width, bias=qkv_bias)
        self.k_proj = nn.Linear(width, width, bias=qkv_bias)
        self.v_proj = nn.Linear(width, width, bias=qkv_bias)
        self.o_proj = nn.Linear(width, width)

    def project(self, tokens: Tensor) -> list[Tensor]:
        """Return the (batch, heads, tokens, head_dim) queries, keys and values of (batch, tokens, width) tokens."""
        return [split_heads(layer(tokens), self.num_heads) for layer in (self.q_proj, self.k_proj, self.v_proj)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, gaussian: Gaussian | None, mask: Tensor | None, eager: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return softmax(q k^T / sqrt(d) + Gaussian + mask) v, with the heads joined and projected.

        With `eager`, the (batch, heads, tokens, tokens) probabilities come second.
        """
        implementation = "eager" if eager else self.config._attn_implementation
        dropout = self.attention_dropout if self.training else 0.0
        probabilities = None
        if gaussian is not None and (mask is not None or implementation not in ("sdpa", GAUSSIAN_FLASH)):
            mask = gaussian.mask(query.dtype) if mask is None else gaussian.mask(query.dtype) + mask
            gaussian = None

        if gaussian is not None:
            options = {"dropout_p": dropout, "scale": self.scaling, "implementation": implementation}
            output = gaussian_attention(query, key, value, gaussian, **options)
        elif implementation == "eager":
            output, probabilities = eager_attention(query, key, value, mask, dropout, self.scaling)
        elif implementation != "sdpa":
            attention = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, None)
            output, probabilities = attention(self, query, key, value, mask, scaling=self.scaling, dropout=dropout)
            output = output.transpose(1, 2)
        elif mask is not None:
            output = masked_attention(query, key, value, mask, dropout, self.scaling)
        else:
            output = _plain_attention(query, key, value, dropout, self.scaling)

        output = output.transpose(1, 2)
        if torch.compiler.is_exporting():  # ONNX may replace SDPA by a kernel with another memory layout.
            output = output.clone(memory_format=torch.contiguous_format)
        return self.o_proj(output.flatten(2)), probabilities


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
    """Return SDPA, but avoid the CPU's fused kernel in bfloat16 where it is slow: backward, and forward without AMX."""
    is_trained = query.requires_grad or key.requires_grad or value.requires_grad
    if query.is_cpu and query.dtype == torch.bfloat16 and not has_torch_function((query,)):
        if not dropout and not is_traced() and _products_are_faster(query.shape[2], is_trained):
            heads = max(1, SCORES_AT_ONCE // query.shape[2] ** 2)
            groups = [tensor.flatten(0, 1).split(heads) for tensor in (query * scale, key, value)]
            outputs = [(queries @ keys.mT).softmax(-1) @ values for queries, keys, values in zip(*groups, strict=True)]
            return torch.cat(outputs).unflatten(0, query.shape[:2])
        if is_trained:
            with torch.autocast("cpu", enabled=False):
                return _plain_attention(query.float(), key.float(), value.float(), dropout, scale).to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=scale)


def _products_are_faster(tokens: int, is_trained: bool) -> bool:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if not capabilities.get("avx512_bf16"):
        return False
    if is_trained:
        return tokens <= _MAX_TRAINED_TOKENS
    return tokens <= _MAX_TOKENS and not capabilities.get("amx_bf16")
