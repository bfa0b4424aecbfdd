# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Mimetic initialisation (arXiv 2305.09828): attention starts with the weights that pre-training tends to give."""

import torch
from torch import Tensor, nn

from .attention import LocalityAttention


@torch.no_grad()
def initialize_mimetic(layers: nn.Module, projection: nn.Conv2d, positions: Tensor, grid: tuple[int, int]) -> None:
    """Overwrite a new ViT's attention weights, its patch projection and its (1, tokens, width) position table."""
    for module in layers.modules():
        if isinstance(module, LocalityAttention):
            _initialize_attention(module)
    # With weights of `initializer_range`, a patch's content would be a fifth of the size of its position embedding.
    nn.init.kaiming_uniform_(projection.weight, a=5**0.5)
    table = sine_cosine_table(grid, positions.shape[2])
    positions[0, -len(table) :] = table


def _factors(noise: float, diagonal: float, width: int, rank: int) -> tuple[Tensor, Tensor]:
    """Return (width, rank) A and B, with A B^T the nearest to noise * Z + diagonal * I. Z has variance 1 / width."""
    target = noise * torch.randn(width, width, dtype=torch.float32) / width**0.5 + diagonal * torch.eye(width)
    left, values, right = torch.linalg.svd(target)
    roots = values[:rank].sqrt()
    return left[:, :rank] * roots, right.T[:, :rank] * roots


def _initialize_attention(attention: LocalityAttention) -> None:
    """Make each head attend to tokens like its own, and subtract what it finds."""
    width = attention.config.hidden_size
    head_dim = attention.head_dim
    for start in range(0, width, head_dim):
        query, key = _factors(0.7, 0.7, width, head_dim)
        attention.q_proj.weight[start : start + head_dim] = query.T
        attention.k_proj.weight[start : start + head_dim] = key.T
    value, output = _factors(0.4, -0.4, width, width)
    attention.v_proj.weight.copy_(value.T)
    attention.o_proj.weight.copy_(output)


def sine_cosine_table(grid: tuple[int, int], width: int) -> Tensor:
    """Return (patches, width) positions. With them, the tokens most like a patch are its neighbours."""
    frequencies = 10_000 ** -(torch.arange(width // 4) / (width // 4))
    places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1]))
    angles = (places[:, :, None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
