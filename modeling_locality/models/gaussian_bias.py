"""LocAt's Gaussian attention bias (arXiv 2603.04892), kept as two factors per query.

    S[p, t] = alpha_p * exp(-dy^2 / (2 (var_p,y + eps))) * exp(-dx^2 / (2 (var_p,x + eps)))

Row p of S is the outer product of a vector over grid rows and a vector over grid columns.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# exp(-30) is far below float32's resolution, and stopping there keeps products clear of slow denormal floats.
MIN_EXPONENT = -30.0


class Gaussian(NamedTuple):
    """One bell per query token. Queries are on the last axis, which keeps the CPU's inner loops long.

    Attributes:
        strength: (batch, heads, 1, tokens): alpha, and 0 for prefix tokens.
        row_rate, column_rate: (batch, heads, 1, tokens): -1 / (2 (var + eps)).
        row_offsets: (rows, tokens): dy^2 from each query to each grid row.
        column_offsets: (columns, tokens): dx^2 likewise.
    """

    strength: Tensor
    row_rate: Tensor
    column_rate: Tensor
    row_offsets: Tensor
    column_offsets: Tensor

    def factors(self) -> tuple[Tensor, Tensor]:
        """The bells of height 1 over rows, (..., rows, tokens), and over columns, (..., columns, tokens)."""
        return (
            (self.row_rate * self.row_offsets).clamp_min_(MIN_EXPONENT).exp_(),
            (self.column_rate * self.column_offsets).clamp_min_(MIN_EXPONENT).exp_(),
        )

    def mask(self, dtype: torch.dtype) -> Tensor:
        """S as a (batch, heads, queries, keys) additive mask."""
        rows, columns = self.factors()
        rows, columns = (self.strength * rows).mT.contiguous(), columns.mT.contiguous()
        bias = (rows.unsqueeze(-1) * columns.unsqueeze(-2)).flatten(-2).to(dtype)
        return F.pad(bias, (bias.shape[-2] - bias.shape[-1], 0))


class GaussianBias(nn.Module):
    """Predicts each query's Gaussian. The heads of a block share the two small linear layers.

    Args:
        grid: The (rows, columns) that the model is built for. G is its longer side.
        gated: Scale each head's bias by a learned gate, so that a pretrained model can start from no bias.
    """

    def __init__(self, head_dim: int, num_heads: int, grid: tuple[int, int], gated: bool) -> None:
        super().__init__()
        self.variance = nn.Linear(head_dim, 2)
        self.strength = nn.Linear(head_dim, 1)
        self.gate = nn.Parameter(torch.empty(num_heads)) if gated else None
        self.longer_side, self.shorter_side = max(grid), min(grid)
        self.eps = 0.1
        while (self.longer_side - 1) ** 2 / (2 * self.eps**2) > 32_500:
            self.eps *= 2

    def _project(self, query: Tensor) -> Tensor:
        layers = (self.variance, self.strength)
        if any(type(layer) is not nn.Linear for layer in layers):  # an adapter such as LoRA acts only when called
            return torch.cat([layer(query.to(layer.weight.dtype)) for layer in layers], dim=-1).to(query.dtype)
        weight = torch.cat([layer.weight for layer in layers]).to(query.dtype)
        bias = torch.cat([layer.bias for layer in layers]).to(query.dtype)
        return F.linear(query, weight, bias)

    def predict(self, query: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Variances + eps in patches^2, (batch, heads, 2, tokens), and strengths, (batch, heads, 1, tokens).

        var = G^2 sigmoid(W_v q + b_v - ln(G^2 - 1)) and alpha = softplus(w_a q + b_a), in at least float32.
        `query` is (batch, heads, tokens, head width), before scaling and rotation.
        """
        dtype = torch.promote_types(query.dtype, torch.float32)
        area = self.longer_side**2
        with torch.autocast(query.device.type, enabled=False):
            # Tokens before heads is the projection's own memory order, so the queries are not copied.
            raw = self._project(query.transpose(1, 2).to(dtype)).permute(0, 2, 3, 1).contiguous()
        raw_variance, raw_strength = raw.split([2, 1], dim=2)
        ceiling: Any = area * torch.sym_min(*grid) / self.shorter_side
        variance = ceiling * torch.sigmoid(raw_variance - math.log(max(area - 1, 1))) + self.eps
        strength = F.softplus(raw_strength)
        return variance, strength if self.gate is None else strength * self.gate.to(dtype).view(-1, 1, 1)

    def forward(self, query: Tensor, grid: tuple[int, int]) -> Gaussian:
        rows, columns = grid
        variance, strength = self.predict(query, grid)
        row_rate, column_rate = (-0.5 / variance).split(1, dim=2)
        token = torch.arange(query.shape[2], device=query.device) - (query.shape[2] - rows * columns)
        patch = token.clamp_min(0)
        row = patch // columns  # ONNX's exporter has no remainder by a free size
        return Gaussian(
            strength * (token >= 0),
            row_rate,
            column_rate,
            self._squared_offsets(rows, row).to(variance.dtype),
            self._squared_offsets(columns, patch - row * columns).to(variance.dtype),
        )

    def _squared_offsets(self, length: int, positions: Tensor) -> Tensor:
        offsets = torch.arange(length, device=positions.device)[:, None] - positions
        return offsets.abs().clamp_max(self.longer_side - 1).square()
