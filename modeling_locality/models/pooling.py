"""From tokens to one vector per image."""

import torch
from torch import Tensor

JOINING_POOLINGS = ("cls_mean", "distilled")  # their vector is twice as wide as a token


def refine(tokens: Tensor, num_heads: int, num_rows: int) -> Tensor:
    """The first `num_rows` rows of PRR (LocAt, arXiv 2603.04892): per head, softmax(X X^T / sqrt(d)) X.

    It has no weights. Its purpose is to send the classifier's gradient unevenly to every patch.
    (batch, tokens, width) -> (batch, num_rows, width).
    """
    heads = tokens.unflatten(-1, (num_heads, -1)).transpose(1, 2)
    scores = (heads[:, :, :num_rows] * heads.shape[-1] ** -0.5) @ heads.mT
    return (scores.softmax(-1) @ heads).transpose(1, 2).flatten(2)


def pool(tokens: Tensor, pooling: str, num_heads: int, num_class: int, num_prefix: int) -> Tensor:
    """(batch, tokens, width) -> one vector per image. Several class tokens are joined."""
    if pooling == "cls":
        return tokens[:, :num_class].flatten(1)
    if pooling == "prr":
        return refine(tokens, num_heads, num_class).flatten(1)
    if pooling == "distilled":
        return tokens[:, :2].flatten(1)
    mean = tokens[:, num_prefix:].mean(1)
    return mean if pooling == "mean" else torch.cat([tokens[:, 0], mean], dim=1)
