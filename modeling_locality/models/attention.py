"""Self-attention, with or without the Gaussian bias."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from .configuration_locality_vit import LocalityViTConfig
from .cpu_bfloat16 import attend_by_products, products_are_faster
from .gaussian_bias import Gaussian, GaussianBias
from .lean_attention import LeanGaussianAttention, is_short
from .recomputed_attention import recomputed_attention
from .rope import AxialRoPE, MixedRoPE

# Every instance sees what is registered. `set_attn_implementation` looks for this name in the source.
ALL_ATTENTION_FUNCTIONS = AttentionInterface()


def eager_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, dropout: float
) -> tuple[Tensor, Tensor]:
    scores = (query * scaling) @ key.mT
    if mask is not None:
        scores = scores + mask
    probabilities = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    probabilities = F.dropout(probabilities, dropout, module.training)
    return (probabilities @ value).transpose(1, 2), probabilities


def project_heads(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as (batch, heads, tokens, d)."""
    query, key, value = (
        projection(hidden_states).unflatten(-1, (-1, module.head_dim)).transpose(1, 2)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    return query, key, value


def _on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _attend_with_mask(
    module: Any, implementation: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float
) -> tuple[Tensor, Tensor | None]:
    if implementation == "sdpa":
        trains_inputs = query.requires_grad or key.requires_grad or value.requires_grad
        is_plain_bfloat16 = mask is None and _on_cpu(query) and query.dtype == torch.bfloat16
        if is_plain_bfloat16 and not dropout and not _is_traced() and products_are_faster(query, trains_inputs):
            return attend_by_products(query, key, value, module.scaling), None
        if mask is not None and mask.requires_grad and not trains_inputs:
            implementation = "eager"  # MPS's fused kernel has no backward pass for a mask alone
        elif is_plain_bfloat16 and trains_inputs:
            # The CPU's fused kernel has a backward pass that is several times faster in float32.
            with torch.autocast("cpu", enabled=False):
                output, _ = _attend_with_mask(module, "sdpa", query.float(), key.float(), value.float(), None, dropout)
            return output.to(query.dtype), None
    function = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention)
    output, probabilities = function(module, query, key, value, mask, scaling=module.scaling, dropout=dropout)
    if torch.compiler.is_exporting():  # ONNX may lower SDPA to a kernel with another memory layout
        output = output.clone(memory_format=torch.contiguous_format)
    return output, probabilities


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gaussian: Gaussian | None,
    mask: Tensor | None = None,
    output_attentions: bool | None = False,
) -> tuple[Tensor, Tensor | None]:
    """softmax(q k^T / sqrt(d) + S + mask) v, from (batch, heads, tokens, d) to (batch, tokens, heads, d).

    Plain SDPA keeps only the factors of S, in one way on the CPU and in another elsewhere. Everything else (eager or
    custom attention, Swin, compiling and export) gets S as an additive mask.
    """
    # SDPA cannot return probabilities, and an empty `attentions` tuple helps nobody.
    implementation = "eager" if output_attentions else module.config._attn_implementation
    dropout = module.attention_dropout if module.training else 0.0
    if gaussian is None:
        return _attend_with_mask(module, implementation, query, key, value, mask, dropout)

    if implementation == "sdpa" and mask is None and not _is_traced():
        if _on_cpu(query) and not dropout:
            with torch.autocast("cpu", enabled=False):
                return LeanGaussianAttention.apply(query, key, value, module.scaling, *gaussian), None
        if not is_short(query):

            def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
                return _attend_with_mask(module, implementation, query, key, value, bias, dropout)[0]

            return recomputed_attention(attention, query, key, value, gaussian, dropout > 0), None
    bias = gaussian.mask(query.dtype)
    return _attend_with_mask(module, implementation, query, key, value, bias if mask is None else bias + mask, dropout)


class LocalityViTAttention(nn.Module):
    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__()
        self.config = config
        width, heads = config.hidden_size, config.num_attention_heads
        self.head_dim = width // heads
        self.scaling = self.head_dim**-0.5
        self.attention_dropout = config.attention_probs_dropout_prob
        self.is_causal = False  # transformers' SDPA function assumes causal attention unless told otherwise
        self.q_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.o_proj = nn.Linear(width, width)
        norm = nn.LayerNorm if config.use_qk_norm else nn.Identity
        self.q_norm = norm(self.head_dim, eps=config.layer_norm_eps)
        self.k_norm = norm(self.head_dim, eps=config.layer_norm_eps)
        self.rope: nn.Module | None = None
        if config.position_embedding_type == "rope":
            self.rope = MixedRoPE(heads, self.head_dim)
        elif config.position_embedding_type == "axial_rope":
            self.rope = AxialRoPE(self.head_dim, config.axial_rope_base)
        self.gaussian = None
        if config.use_gaussian_bias:
            self.gaussian = GaussianBias(self.head_dim, heads, config.grid, config.gaussian_bias_gate)

    def forward(
        self, hidden_states: Tensor, grid: tuple[int, int], output_attentions: bool | None = False
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = project_heads(self, hidden_states)
        query, key = self.q_norm(query).to(value.dtype), self.k_norm(key).to(value.dtype)
        gaussian = None if self.gaussian is None else self.gaussian(query, grid)
        if self.rope is not None:
            query, key = self.rope(query, key, grid)
        output, probabilities = attend(self, query, key, value, gaussian, output_attentions=output_attentions)
        return self.o_proj(output.flatten(2)), probabilities
