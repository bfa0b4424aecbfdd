"""One transformer block."""

import torch
from torch import Tensor, nn
from torchvision.ops import stochastic_depth
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2FN

from .attention import LocalityViTAttention
from .configuration_locality_vit import LocalityViTConfig
from .jumbo import JumboLayerNorm


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(width))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states * self.scale


def move_peaks_to_register(activations: Tensor, neurons: list[int], num_prefix: int, count: int = 1) -> Tensor:
    """Test-time registers (arXiv 2506.08010), on (batch, tokens, neurons) activations.

    In each listed neuron the last `count` prefix tokens take the image's activation of largest magnitude, and patches
    get 0.
    """
    chosen = activations[..., neurons]
    peaks = chosen.gather(1, chosen.abs().argmax(1, keepdim=True)).expand(-1, count, -1)
    moved = torch.cat([chosen[:, : num_prefix - count], peaks, torch.zeros_like(chosen[:, num_prefix:])], dim=1)
    return activations.index_copy(2, torch.tensor(neurons, device=activations.device), moved)


class LocalityViTMLP(nn.Module):
    """fc2(act(fc1 x)), or with SwiGLU fc2(silu(gate x) * fc1 x)."""

    def __init__(self, config: LocalityViTConfig, index: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.gate = nn.Linear(config.hidden_size, config.intermediate_size) if config.use_swiglu_ffn else None
        self.activation = ACT2FN["silu" if config.use_swiglu_ffn else config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)
        self.register_neurons = sorted({neuron for block, neuron in config.register_neurons or () if block == index})
        self.num_test_time_registers = config.num_test_time_registers
        self.num_prefix = config.num_prefix_tokens - config.num_jumbo_tokens  # Jumbo tokens have their own MLP

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.gate is None:
            activations = self.activation(self.fc1(hidden_states))
        else:
            activations = self.activation(self.gate(hidden_states)) * self.fc1(hidden_states)
        if self.register_neurons:
            activations = move_peaks_to_register(
                activations, self.register_neurons, self.num_prefix, self.num_test_time_registers
            )
        return self.fc2(activations)


class LocalityViTLayer(GradientCheckpointingLayer):
    def __init__(self, config: LocalityViTConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        scale = nn.Identity if config.layerscale_value is None else LayerScale
        self.layernorm_before = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.attention = LocalityViTAttention(config)
        self.attention_scale = scale(width)
        self.layernorm_after = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.mlp = LocalityViTMLP(config, index)
        self.mlp_scale = scale(width)
        self.num_jumbo = config.num_jumbo_tokens
        if self.num_jumbo:
            self.jumbo_layernorm = JumboLayerNorm(config)
            self.jumbo_scale = scale(self.num_jumbo * width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.drop_path_rate = config.drop_path_rate * index / max(config.num_hidden_layers - 1, 1)

    def _add(self, residual: Tensor, branch: Tensor) -> Tensor:
        return residual + stochastic_depth(self.dropout(branch), self.drop_path_rate, "row", self.training)

    def _feed_forward(self, hidden_states: Tensor) -> Tensor:
        return self.mlp_scale(self.mlp(self.layernorm_after(hidden_states)))

    def forward(
        self,
        hidden_states: Tensor,
        grid: tuple[int, int],
        jumbo_mlp: nn.Module | None = None,
        output_attentions: bool | None = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the hidden states, and with `output_attentions` a pair of those and the probabilities."""
        attended, probabilities = self.attention(self.layernorm_before(hidden_states), grid, output_attentions)
        hidden_states = self._add(hidden_states, self.attention_scale(attended))
        if jumbo_mlp is None:
            branch = self._feed_forward(hidden_states)
        else:
            jumbo, others = hidden_states[:, : self.num_jumbo], hidden_states[:, self.num_jumbo :]
            wide = self.jumbo_scale(jumbo_mlp(self.jumbo_layernorm(jumbo))).view_as(jumbo)
            branch = torch.cat([wide, self._feed_forward(others)], dim=1)
        hidden_states = self._add(hidden_states, branch)
        return (hidden_states, probabilities) if output_attentions else hidden_states
