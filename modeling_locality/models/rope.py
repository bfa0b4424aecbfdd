"""2-D rotary position embeddings: RoPE-Mixed (arXiv 2403.13298), and DINOv3's axial one (arXiv 2508.10104)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class MixedRoPE(nn.Module):
    """Turns channel pair j of a patch's query and key by f_x,j * column + f_y,j * row, with f learned per head.

    Positions are integers from 0 on any grid. Prefix tokens are not turned.
    """

    def __init__(self, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.empty(2, num_heads, head_dim // 2))  # columns, then rows

    def initial_frequencies(self) -> Tensor:
        """Magnitudes 10^(-4i/d): half the pairs along one random direction per head, the others at a right angle."""
        _, heads, pairs = self.frequencies.shape
        magnitudes = 10.0 ** (-2 * torch.arange(pairs // 2) / pairs)
        directions = 2 * math.pi * torch.rand(heads, 1) + torch.tensor([0, math.pi / 2])
        return (torch.stack([directions.cos(), directions.sin()]).unsqueeze(-1) * magnitudes).flatten(2)

    def forward(self, query: Tensor, key: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Both are (batch, heads, tokens, d)."""
        along_x, along_y = self.frequencies.to(torch.promote_types(query.dtype, torch.float32)).unsqueeze(2)
        patch = torch.arange(grid[0] * grid[1], device=query.device).unsqueeze(1)
        row = patch // grid[1]
        angles = along_x * (patch - row * grid[1]) + along_y * row
        angles = F.pad(angles, (0, 0, query.shape[2] - patch.shape[0], 0))
        cos, sin = angles.cos(), angles.sin()

        def turn(states: Tensor) -> Tensor:
            even, odd = states.unflatten(-1, (-1, 2)).unbind(-1)
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(states.dtype)

        return turn(query), turn(key)


class AxialRoPE(nn.Module):
    """Turns channels j and j + d/2 together: half of the pairs by a patch's row, and the others by its column.

    Positions run from -1 to 1 on any grid, and there are no weights. Prefix tokens are not turned.
    """

    def __init__(self, head_dim: int, base: float) -> None:
        super().__init__()
        self.head_dim, self.base = head_dim, base

    def forward(self, query: Tensor, key: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Both are (batch, heads, tokens, d)."""
        dtype = torch.promote_types(query.dtype, torch.float32)
        steps = torch.arange(0, self.head_dim, 4, dtype=dtype, device=query.device)
        frequencies = 2 * math.pi / self.base ** (steps / self.head_dim)
        centres = (torch.arange(length, dtype=dtype, device=query.device) + 0.5 for length in grid)
        rows, columns = torch.meshgrid([2 * each / (each[-1] + 0.5) - 1 for each in centres], indexing="ij")
        angles = torch.cat([rows.reshape(-1, 1) * frequencies, columns.reshape(-1, 1) * frequencies], dim=1)
        angles = F.pad(angles, (0, 0, query.shape[2] - angles.shape[0], 0))
        cos, sin = angles.cos(), angles.sin()

        def turn(states: Tensor) -> Tensor:
            first, second = states.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(states.dtype)

        return turn(query), turn(key)
