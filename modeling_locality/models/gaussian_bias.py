# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The Gaussian attention bias of "Locality-Attending Vision Transformer" (LocAt, arXiv 2603.04892).

Each patch's query predicts two variances and a strength, and adds this to its logit for a patch (dy, dx) away:

    strength * exp(-dy^2 / (2 * row_variance)) * exp(-dx^2 / (2 * column_variance))

The bias is a product of one vector over the rows and one over the columns, so it is kept as those two factors.
`gaussian_attention.py` applies it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Grid = tuple[int, int]  # rows and columns of patches

MIN_EXPONENT = -30.0  # exp(-30) is as good as 0, and keeps products clear of slow denormal floats.
GATE_SCALE = 1000.0  # Adam moves a weight by about the learning rate per step, so a gate opens within some 100 steps.


class Gaussian(NamedTuple):
    """Each query's Gaussian over the grid: bias = strength * exp(row_rate * dy^2) * exp(column_rate * dx^2)."""

    strength: Tensor  # (batch, heads, 1, queries), and 0 for prefix tokens
    row_rate: Tensor  # (batch, heads, 1, queries): -1 / (2 * row_variance)
    column_rate: Tensor  # (batch, heads, 1, queries): -1 / (2 * column_variance)
    row_offsets: Tensor  # (rows, queries): dy^2 from each query to each row
    column_offsets: Tensor  # (columns, queries): dx^2 from each query to each column

    def factors(self) -> tuple[Tensor, Tensor]:
        """Return the (batch, heads, rows, queries) and (batch, heads, columns, queries) factors, without strength."""
        rows = (self.row_rate * self.row_offsets).clamp_min_(MIN_EXPONENT).exp_()
        columns = (self.column_rate * self.column_offsets).clamp_min_(MIN_EXPONENT).exp_()
        return rows, columns

    def mask(self, dtype: torch.dtype) -> Tensor:
        """Return the bias as a (batch, heads, queries, keys) additive mask. Prefix tokens get 0."""
        rows, columns = self.factors()
        bias = (self.strength * rows).mT.contiguous().unsqueeze(-1) * columns.mT.contiguous().unsqueeze(-2)
        bias = bias.flatten(-2).to(dtype)
        tokens, patches = bias.shape[-2:]
        if torch.compiler.is_compiling():
            return F.pad(bias, (tokens - patches, 0))
        # A GPU's SDPA copies a mask unless its rows lie a multiple of 8 values apart.
        return F.pad(bias, (tokens - patches, -tokens % 8))[..., :tokens]


class QueryProjection(nn.Linear):
    """A linear layer that computes in its input's dtype, so that a half-precision model still gets a float32 bias."""

    def reset_parameters(self) -> None:
        """Start as LocAt does, with a deviation of 0.02 and no offset."""
        super().reset_parameters()
        with torch.no_grad():
            self.weight *= 0.02 * math.sqrt(3 * self.in_features)
            self.bias.zero_()

    def forward(self, query: Tensor) -> Tensor:
        return F.linear(query, self.weight.to(query.dtype), self.bias.to(query.dtype))


class GaussianBias(nn.Module):
    """LocAt's Gaussian attention bias (arXiv 2603.04892), for one attention layer. All its heads share the weights.

    Call it with the layer's queries, before any scaling or rotation, and give the result to `gaussian_attention`:

        class Attention(nn.Module):
            def __init__(self, width, num_heads, grid):
                super().__init__()
                self.num_heads = num_heads
                self.qkv = nn.Linear(width, 3 * width)
                self.gaussian = GaussianBias(width // num_heads, num_heads, grid)

            def forward(self, tokens, grid):
                query, key, value = self.qkv(tokens).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
                output = gaussian_attention(query, key, value, self.gaussian(query, grid))
                return output.transpose(1, 2).flatten(2)

    The last rows * columns tokens are the patches, row by row. Any before them, such as CLS and registers, are prefix
    tokens, which neither give nor get a bias.

    Args:
        head_dim: The width of one head.
        num_heads: The number of heads.
        grid: The (rows, columns) of patches that the model is built for. It also runs on other grids.
        gated: Multiply each head's bias by a learned gate that starts at 0. This is our addition for pretrained
            models, which then start with unchanged outputs. The paper trains from scratch, without a gate.
        gate_scale: The gate is `tanh(|gate_scale * weight|)`. It opens at fine-tuning's small learning rates, never
            turns the bias against the neighbours, and ends at the paper's bias. With None, the gate is the weight.
    """

    def __init__(
        self, head_dim: int, num_heads: int, grid: Grid, gated: bool = False, gate_scale: float | None = GATE_SCALE
    ) -> None:
        super().__init__()
        self.variance = QueryProjection(head_dim, 2)
        self.strength = QueryProjection(head_dim, 1)
        self.gate = nn.Parameter(torch.zeros(num_heads)) if gated else None
        self.gate_scale = gate_scale
        self.grid = grid

    @property
    def eps(self) -> float:
        """The number that is added to each variance. It doubles on large grids, as in the authors' code."""
        eps = 0.1
        while (max(self.grid) - 1) ** 2 / (2 * eps**2) > 32_500:
            eps *= 2
        return eps

    def _opening(self, gate: Tensor) -> Tensor:
        if self.gate_scale is None:
            return gate
        return torch.tanh(self.gate_scale * torch.where(gate < 0, -gate, gate))  # `abs` has no gradient at 0.

    def predict(self, query: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the (batch, heads, 2, queries) variances in patches^2, and (batch, heads, 1, queries) strengths."""
        tokens = at_least_float32(query.transpose(1, 2))
        with torch.autocast(query.device.type, enabled=False):
            raw_variance = self.variance(tokens).permute(0, 2, 3, 1).contiguous()
            raw_strength = self.strength(tokens).permute(0, 2, 3, 1).contiguous()
        area = max(self.grid) ** 2
        shorter: Any = min(grid) if isinstance(sum(grid), int) else torch.sym_min(*grid)  # An export has symbols here.
        max_variance = area * shorter / min(self.grid)  # grows with the input's grid
        variance = max_variance * torch.sigmoid(raw_variance - math.log(max(area - 1, 1))) + self.eps  # starts near 1
        strength = F.softplus(raw_strength)
        if self.gate is not None:
            strength = strength * self._opening(self.gate.to(strength.dtype)).view(-1, 1, 1)
        return variance, strength

    def forward(self, query: Tensor, grid: Grid) -> Gaussian:
        """Return the Gaussians of (batch, heads, tokens, head_dim) queries, whose patches lie on `grid`."""
        rows, columns = grid
        if query.ndim != 4 or query.shape[3] != self.variance.in_features or query.shape[2] < rows * columns:
            raise ValueError(
                f"`query` must be (batch, heads, tokens, {self.variance.in_features}), with at least the "
                f"{rows * columns} tokens of a {rows}x{columns} grid; got {tuple(query.shape)}."
            )
        variance, strength = self.predict(query, grid)
        row_rate, column_rate = (-0.5 / variance).split(1, dim=2)

        num_prefix = query.shape[2] - rows * columns
        patch = torch.arange(query.shape[2], device=query.device) - num_prefix  # negative for prefix tokens
        row = torch.div(patch.clamp_min(0), columns, rounding_mode="trunc")  # `//` and `%` export badly to ONNX.
        column = patch.clamp_min(0) - row * columns
        farthest = max(self.grid) - 1
        dy = (torch.arange(rows, device=query.device)[:, None] - row).abs().clamp_max(farthest)
        dx = (torch.arange(columns, device=query.device)[:, None] - column).abs().clamp_max(farthest)
        return Gaussian(strength * (patch >= 0), row_rate, column_rate, (dy * dy).to(variance), (dx * dx).to(variance))


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
