# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Register tokens, from "Vision Transformers Need Registers" (arXiv 2309.16588).

A large ViT stores global information in a few patches, whose norms then stand far above the rest. Registers are extra
tokens that take this job over. They follow CLS, pass through every block, and are left out of all dense outputs.

Test-time registers (arXiv 2506.08010) need no training: they are fed by the few MLP neurons that make the outliers.
"""

import torch
from torch import Tensor, nn


def make_registers(count: int, width: int) -> nn.Parameter | None:
    """Return (1, count, width) learned tokens for the model to initialise, or None for a count of 0."""
    return nn.Parameter(torch.empty(1, count, width)) if count else None


def prefix_tokens(cls_token: Tensor | None, registers: Tensor | None) -> Tensor | None:
    """Return the (1, tokens, width) tokens that come before the patches: CLS, and then the registers."""
    learned = [tokens for tokens in (cls_token, registers) if tokens is not None]
    return torch.cat(learned, dim=1) if learned else None


def move_peaks_to_register(activations: Tensor, neurons: list[int], num_prefix: int, count: int = 1) -> Tensor:
    """Apply test-time registers to an MLP's (batch, tokens, neurons) activations.

    In each of the `neurons`, the last `count` of the `num_prefix` prefix tokens get the peak, and the patches get 0.
    """
    chosen = activations[..., neurons]
    peaks = chosen.gather(1, chosen.abs().argmax(1, keepdim=True)).expand(-1, count, -1)
    moved = torch.cat([chosen[:, : num_prefix - count], peaks, torch.zeros_like(chosen[:, num_prefix:])], dim=1)
    return activations.index_copy(2, torch.tensor(neurons, device=activations.device), moved)
