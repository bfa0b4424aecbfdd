# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Patch Representation Refinement (PRR), the pooling of LocAt (arXiv 2603.04892).

A classifier that reads CLS alone sends no gradient to the last block's patches, and one that reads their mean sends
each the same. PRR puts one more attention step before the classifier, so that every patch gets a gradient of its own.
"""

from torch import Tensor


def refine(tokens: Tensor, num_heads: int, num_queries: int) -> Tensor:
    """Return the first `num_queries` rows of softmax(X X^T / sqrt(d)) X, computed per head and without any weights."""
    heads = tokens.unflatten(-1, (num_heads, -1)).transpose(1, 2)
    scores = (heads[:, :, :num_queries] * heads.shape[-1] ** -0.5) @ heads.mT
    return (scores.softmax(-1) @ heads).transpose(1, 2).flatten(2)


def prr_pool(tokens: Tensor, num_heads: int, num_class_tokens: int = 1) -> Tensor:
    """Return CLS after PRR (LocAt, arXiv 2603.04892). Give it to the classifier in place of `tokens[:, 0]`.

    Args:
        tokens: All (batch, tokens, width) tokens after the final LayerNorm, with CLS first.
        num_heads: The model's number of attention heads.
        num_class_tokens: How many of the first tokens to read and join.

    Returns:
        The (batch, num_class_tokens * width) pooled vectors.
    """
    if tokens.ndim != 3 or tokens.shape[2] % num_heads:
        raise ValueError(f"`tokens` must be (batch, tokens, a multiple of {num_heads}); got {tuple(tokens.shape)}.")
    return refine(tokens, num_heads, num_class_tokens).flatten(1)
