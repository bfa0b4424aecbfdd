"""transformers' Swin blocks, with the Gaussian bias and with windows fixed when the model is built."""

from typing import Any

from torch import Tensor, nn
from transformers.models.swin.modeling_swin import SwinAttention, SwinLayer, SwinPatchMerging

from .attention import attend, project_heads
from .configuration_locality_swin import LocalitySwinConfig
from .gaussian_bias import GaussianBias


class LocalitySwinAttention(SwinAttention):
    def __init__(self, config: LocalitySwinConfig, width: int, heads: int, window: int) -> None:
        super().__init__(config, width, heads, window)
        self.window = (window, window)
        self.gaussian = None
        if config.use_gaussian_bias:
            self.gaussian = GaussianBias(self.head_dim, heads, self.window, config.gaussian_bias_gate)

    def forward(
        self, windows: Tensor, shift_mask: Tensor | None = None, output_attentions: bool | None = False, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`windows` is (images * windows, tokens, width), and `shift_mask` is (windows, tokens, tokens)."""
        query, key, value = project_heads(self, windows)
        mask = self.relative_position_bias()
        if shift_mask is not None:
            mask = mask + shift_mask.unsqueeze(1).repeat(windows.shape[0] // shift_mask.shape[0], 1, 1, 1)
        gaussian = None if self.gaussian is None else self.gaussian(query, self.window)
        output, probabilities = attend(self, query, key, value, gaussian, mask, output_attentions)
        return self.o_proj(output.flatten(2)), probabilities


class LocalitySwinStage(nn.Module):
    """Halves the grid, unless it is the first, and then runs its blocks."""

    def __init__(self, config: LocalitySwinConfig, index: int) -> None:
        super().__init__()
        width, heads, grid = config.embed_dim * 2**index, config.num_heads[index], config.stage_grid(index)
        window = min(config.window_size, *grid)
        self.downsample = SwinPatchMerging(width // 2) if index else None
        self.blocks = nn.ModuleList()
        for position in range(config.depths[index]):
            depth = (sum(config.depths[:index]) + position) / max(sum(config.depths) - 1, 1)
            shift = window // 2 if position % 2 and min(grid) > window else 0
            block = SwinLayer(config, width, grid, heads, config.drop_path_rate * depth, shift)
            block.window_size, block.attention = window, LocalitySwinAttention(config, width, heads, window)
            self.blocks.append(block)

    def forward(self, hidden_states: Tensor, grid: tuple[int, int], output_attentions: bool | None = False) -> Tensor:
        """`grid` is that of the incoming tokens."""
        if self.downsample is not None:
            hidden_states, grid = self.downsample(hidden_states, grid), ((grid[0] + 1) // 2, (grid[1] + 1) // 2)
        for block in self.blocks:
            # Otherwise a block that meets a small input shrinks its window for good.
            hidden_states, _ = block(hidden_states, grid, always_partition=True, output_attentions=output_attentions)
        return hidden_states
