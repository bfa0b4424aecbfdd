"""SigLIP's pooling head (arXiv 2303.15343): one learned query attends to every token."""

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from .configuration_locality_vit import LocalityViTConfig


class AttentionPooler(nn.Module):
    """(batch, tokens, width) -> (batch, width). It sees registers too, which take over what outliers held."""

    def __init__(self, config: LocalityViTConfig) -> None:
        super().__init__()
        width, self.num_heads = config.hidden_size, config.num_attention_heads
        self.probe = nn.Parameter(torch.empty(1, 1, width))
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.o_proj = nn.Linear(width, width)
        self.layernorm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.fc1 = nn.Linear(width, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, width)

    def _heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def probabilities(self, tokens: Tensor) -> Tensor:
        """Return the (batch, heads, tokens) weights."""
        query, key = self._heads(self.q_proj(self.probe)), self._heads(self.k_proj(tokens))
        return (query * query.shape[-1] ** -0.5 * key).sum(-1).softmax(-1)

    def forward(self, tokens: Tensor) -> Tensor:
        attended = self.probabilities(tokens).unsqueeze(2) @ self._heads(self.v_proj(tokens))
        pooled = self.o_proj(attended.flatten(1))
        return pooled + self.fc2(self.activation(self.fc1(self.layernorm(pooled))))
