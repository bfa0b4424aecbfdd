# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""How a token knows its place: a learned table that is resized to any grid, or rotary embeddings (RoPE)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .gaussian_bias import Grid, at_least_float32


def bicubic_weights(old: int, new: int, like: Tensor, antialias: bool) -> Tensor:
    """Return the (new, old) matrix of that resizing. Antialiasing widens Keys' kernel with a = -0.5 when it shrinks."""
    if not antialias:
        return F.interpolate(torch.eye(old, device=like.device)[None, None], (new, old), mode="bicubic")[0, 0].to(like)
    targets = torch.arange(new, device=like.device).to(like) + 0.5
    scale = old / torch.ones_like(targets).sum()  # a tensor, so that `new` stays dynamic in an export
    distance = (torch.arange(old, device=like.device) + 0.5 - targets[:, None] * scale).abs() / scale.clamp_min(1)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, far) * (distance < 2)
    return weights / weights.sum(1, keepdim=True)


def resize_position_table(table: Tensor, old: Grid, new: Grid, antialias: bool) -> Tensor:
    """Resize the patch rows of a (1, prefix + patches, width) table bicubically. Prefix rows stay as they are."""
    if not torch.compiler.is_exporting() and old == new:
        return table
    num_prefix = table.shape[1] - old[0] * old[1]
    patches = at_least_float32(table[:, num_prefix:].unflatten(1, old).permute(0, 3, 1, 2))
    # onnxruntime resizes slowly and antialiases differently, and before torch 2.14 MPS cannot train through that.
    if torch.compiler.is_exporting() or (antialias and table.is_mps):
        patches = bicubic_weights(old[0], new[0], patches, antialias) @ patches
        patches = patches @ bicubic_weights(old[1], new[1], patches, antialias).T
    else:
        patches = F.interpolate(patches, size=new, mode="bicubic", align_corners=False, antialias=antialias)
    return torch.cat([table[:, :num_prefix], patches.flatten(2).transpose(1, 2).to(table.dtype)], dim=1)


class MixedRoPE(nn.Module):
    """RoPE-Mixed (arXiv 2403.13298): rotates each pair of adjacent channels by learned multiples of column and row."""

    def __init__(self, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.empty(2, num_heads, head_dim // 2))

    def initial_frequencies(self) -> Tensor:
        """Point half of a head's pairs in one random direction, and the others at a right angle to it."""
        _, heads, pairs = self.frequencies.shape
        magnitudes = 10.0 ** (-2 * torch.arange(pairs // 2) / pairs)
        directions = 2 * math.pi * torch.rand(heads, 1) + torch.tensor([0, math.pi / 2])
        return (torch.stack([directions.cos(), directions.sin()]).unsqueeze(-1) * magnitudes).flatten(2)

    def forward(self, query: Tensor, key: Tensor, grid: Grid) -> list[Tensor]:
        """Return the (batch, heads, tokens, head_dim) queries and keys, rotated. Prefix tokens stay as they are."""
        along_x, along_y = self.frequencies.to(torch.promote_types(query.dtype, torch.float32)).unsqueeze(2)
        patch = torch.arange(grid[0] * grid[1], device=query.device).unsqueeze(1)
        row = torch.div(patch, grid[1], rounding_mode="trunc")  # `//` exports badly to ONNX.
        return rotate(query, key, along_x * (patch - row * grid[1]) + along_y * row, pair_axis=-1)


def axial_rope(query: Tensor, key: Tensor, grid: Grid, base: float) -> list[Tensor]:
    """Apply DINOv3's RoPE (arXiv 2508.10104): half of the pairs turn with the row, and half with the column."""
    like: dict[str, Any] = {"device": query.device, "dtype": torch.promote_types(query.dtype, torch.float32)}
    frequencies = 2 * math.pi / base ** (torch.arange(0, query.shape[-1], 4, **like) / query.shape[-1])
    centres = [torch.arange(length, **like) + 0.5 for length in grid]
    rows, columns = torch.meshgrid([2 * axis / (axis[-1] + 0.5) - 1 for axis in centres], indexing="ij")  # -1 to 1
    angles = torch.cat([rows.reshape(-1, 1) * frequencies, columns.reshape(-1, 1) * frequencies], dim=1)
    return rotate(query, key, angles, pair_axis=-2)


def rotate(query: Tensor, key: Tensor, angles: Tensor, pair_axis: int) -> list[Tensor]:
    """Rotate the patches' channel pairs: (2j, 2j + 1) if `pair_axis` is -1, and (j, j + d/2) if it is -2."""
    angles = F.pad(angles, (0, 0, query.shape[2] - angles.shape[-2], 0))
    cos, sin = angles.cos(), angles.sin()
    rotated = []
    for states in (query, key):
        x, y = states.unflatten(-1, (-1, 2) if pair_axis == -1 else (2, -1)).unbind(pair_axis)
        rotated.append(torch.stack([x * cos - y * sin, x * sin + y * cos], pair_axis).flatten(-2).to(states.dtype))
    return rotated
