"""Swin's embedding, blocks and stages, with the Gaussian bias and with windows fixed when the model is built.

The tensors are named as in transformers' Swin, and the outputs are the same.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2FN

from .attention import attend, project_heads
from .configuration_locality_swin import LocalitySwinConfig
from .gaussian_bias import GaussianBias
from .recording import Recording
from .swin_windows import RelativePositionBias, from_windows, shift_mask, to_windows


def _pad_to_multiple(maps: Tensor, step: int) -> Tensor:
    """Pad (batch, rows, columns, width) at the bottom and the right."""
    return F.pad(maps, (0, 0, 0, -maps.shape[2] % step, 0, -maps.shape[1] % step))


class LocalitySwinPatches(nn.Module):
    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__()
        self.size = config.patch_size
        self.projection = nn.Conv2d(config.num_channels, config.embed_dim, self.size, stride=self.size)

    def forward(self, pixel_values: Tensor) -> Tensor:
        height, width = pixel_values.shape[2:]
        padded = F.pad(pixel_values.to(self.projection.weight.dtype), (0, -width % self.size, 0, -height % self.size))
        return self.projection(padded).flatten(2).transpose(1, 2)


class LocalitySwinEmbeddings(nn.Module):
    def __init__(self, config: LocalitySwinConfig) -> None:
        super().__init__()
        self.patch_embeddings = LocalitySwinPatches(config)
        self.norm = nn.LayerNorm(config.embed_dim)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.dropout(self.norm(self.patch_embeddings(pixel_values)))


class LocalitySwinMerging(nn.Module):
    """Joins each 2x2 square of tokens into one of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)
        self.norm = nn.LayerNorm(4 * width)

    def forward(self, hidden_states: Tensor, grid: tuple[int, int]) -> Tensor:
        maps = _pad_to_multiple(hidden_states.unflatten(1, grid), 2)
        squares = maps.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        joined = squares.permute(0, 1, 3, 4, 2, 5).flatten(3).flatten(1, 2)  # down each column of a square first
        return self.reduction(self.norm(joined))


class LocalitySwinAttention(nn.Module):
    def __init__(self, config: LocalitySwinConfig, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.config = config
        self.window = (window, window)
        self.head_dim = width // heads
        self.scaling = self.head_dim**-0.5
        self.attention_dropout = config.attention_probs_dropout_prob
        self.is_causal = False  # transformers' SDPA function assumes causal attention unless told otherwise
        self.q_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, width, bias=config.qkv_bias)
        self.o_proj = nn.Linear(width, width)
        self.relative_position_bias = RelativePositionBias(heads, window)
        self.gaussian = None
        if config.use_gaussian_bias:
            self.gaussian = GaussianBias(self.head_dim, heads, self.window, config.gaussian_bias_gate)

    def forward(
        self, windows: Tensor, blocked: Tensor | None = None, output_attentions: bool | None = False
    ) -> tuple[Tensor, Tensor | None]:
        """`windows` is (images * windows, tokens, width), and `blocked` is the (windows, tokens, tokens) shift mask."""
        query, key, value = project_heads(self, windows)
        mask = self.relative_position_bias()
        if blocked is not None:
            mask = mask + blocked.unsqueeze(1).repeat(windows.shape[0] // blocked.shape[0], 1, 1, 1)
        gaussian = None if self.gaussian is None else self.gaussian(query, self.window)
        output, probabilities = attend(self, query, key, value, gaussian, mask, output_attentions)
        return self.o_proj(output.flatten(2)), probabilities


class LocalitySwinMLP(nn.Module):
    def __init__(self, config: LocalitySwinConfig, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, int(config.mlp_ratio * width))
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(int(config.mlp_ratio * width), width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(hidden_states)))


class LocalitySwinLayer(GradientCheckpointingLayer):
    def __init__(self, config: LocalitySwinConfig, stage: int, position: int) -> None:
        super().__init__()
        width, shorter_side = config.embed_dim * 2**stage, min(config.stage_grid(stage))
        self.window_size = min(config.window_size, shorter_side)
        self.shift_size = self.window_size // 2 if position % 2 and shorter_side > self.window_size else 0
        self.attention = LocalitySwinAttention(config, width, config.num_heads[stage], self.window_size)
        self.layernorm_before = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.layernorm_after = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.mlp = LocalitySwinMLP(config, width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        depth = (sum(config.depths[:stage]) + position) / max(sum(config.depths) - 1, 1)
        self.drop_path_rate = config.drop_path_rate * depth

    def _drop_path(self, branch: Tensor) -> Tensor:
        """Stochastic depth, drawn as transformers' Swin draws it."""
        if not self.training or not self.drop_path_rate:
            return branch
        survival = 1 - self.drop_path_rate
        survives = torch.rand(len(branch), 1, 1, dtype=branch.dtype, device=branch.device).add_(survival).floor_()
        return branch / survival * survives

    def forward(
        self, hidden_states: Tensor, grid: tuple[int, int], output_attentions: bool | None = False
    ) -> tuple[Tensor, Tensor | None]:
        window, shift = self.window_size, self.shift_size
        maps = _pad_to_multiple(self.layernorm_before(hidden_states).unflatten(1, grid), window)
        blocked = None
        if shift:
            maps, blocked = maps.roll((-shift, -shift), (1, 2)), shift_mask(maps, window, shift)
        attended, probabilities = self.attention(to_windows(maps, window), blocked, output_attentions)
        maps = from_windows(self.dropout(attended), window, maps.shape[1], maps.shape[2])
        if shift:
            maps = maps.roll((shift, shift), (1, 2))
        hidden_states = hidden_states + self._drop_path(maps[:, : grid[0], : grid[1]].flatten(1, 2))
        return self.dropout(self.mlp(self.layernorm_after(hidden_states))) + hidden_states, probabilities


class LocalitySwinStage(nn.Module):
    """Halves the grid, unless it is the first, and then runs its blocks."""

    def __init__(self, config: LocalitySwinConfig, index: int) -> None:
        super().__init__()
        self.downsample = LocalitySwinMerging(config.embed_dim * 2 ** (index - 1)) if index else None
        self.blocks = nn.ModuleList(LocalitySwinLayer(config, index, place) for place in range(config.depths[index]))

    def forward(self, hidden_states: Tensor, grid: tuple[int, int], recording: Recording) -> Tensor:
        """`grid` is that of the incoming tokens."""
        if self.downsample is not None:
            hidden_states, grid = self.downsample(hidden_states, grid), ((grid[0] + 1) // 2, (grid[1] + 1) // 2)
        for block in self.blocks:
            hidden_states, probabilities = block(hidden_states, grid, recording.wants_attentions)
            recording.add_attention(probabilities)
        return hidden_states
