"""Attention with the Gaussian bias on the CPU, in memory that grows with the tokens and not with their square.

SDPA's fused CPU kernel gives no gradient for a mask. Here a few heads are scored at a time, so that the scores stay
in cache; the bias is added in place from its factors; and the backward pass computes the probabilities again,
unless the sequence is so short that keeping them takes no more room than q, k, v and the output do.
Scores are (heads, keys, queries), as the factors are, so every elementwise loop runs along the queries.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .gaussian_bias import Gaussian

SCORES_PER_CHUNK = 2**19


def _chunks(batch: int, heads: int, tokens: int) -> Iterator[tuple[Any, Any]]:
    """(image, head) indices that each give a 3-D view: one head of several images, or several heads of one."""
    size = max(1, SCORES_PER_CHUNK // tokens**2)
    if min(size, batch) >= min(size, heads):
        size = math.ceil(batch / max(1, round(batch / size)))  # even shares, with no sliver at the end
        return ((slice(start, start + size), head) for start in range(0, batch, size) for head in range(heads))
    return ((image, slice(start, start + size)) for image in range(batch) for start in range(0, heads, size))


def _product(left: Tensor, right: Tensor, scaling: float) -> Tensor:
    """`bmm` times a number, which costs no pass of its own here."""
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scaling)


def _patch_keys(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A (heads, rows, columns, queries) view of the scores of patch keys."""
    grid = (rows.shape[1], columns.shape[1])
    return scores[:, -grid[0] * grid[1] :].unflatten(1, grid)


def _probabilities(
    query: Tensor, key: Tensor, gaussian: Gaussian, chunk: tuple[Any, Any], scaling: float
) -> tuple[Tensor, Tensor, Tensor]:
    strength, row_rate, column_rate = (part[chunk] for part in gaussian[:3])
    rows, columns = Gaussian(strength, row_rate, column_rate, *gaussian[3:]).factors()
    scores = _product(key[chunk], query[chunk].mT, scaling).to(rows.dtype)
    _patch_keys(scores, rows, columns).addcmul_((strength * rows).unsqueeze(2), columns.unsqueeze(1))
    return scores.softmax(dim=1), rows, columns


class LeanGaussianAttention(torch.autograd.Function):
    """softmax(q k^T * scaling + S) v, from (batch, heads, tokens, d) inputs to (batch, tokens, heads, d)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, *parts: Tensor) -> Tensor:
        batch, heads, tokens, width = query.shape
        output = value.new_empty(batch, tokens, heads, width)
        by_head = output.transpose(1, 2)
        keeps = tokens <= 4 * width and any(ctx.needs_input_grad)
        kept: list[Tensor] = []
        for chunk in _chunks(batch, heads, tokens):
            probabilities, rows, columns = _probabilities(query, key, Gaussian(*parts), chunk, scaling)
            kept += (probabilities, rows, columns) if keeps else ()
            by_head[chunk] = torch.bmm(probabilities.to(value.dtype).mT, value[chunk])
        ctx.scaling = scaling
        ctx.save_for_backward(query, key, value, output, *parts, *kept)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *rest = ctx.saved_tensors
        gaussian, kept = Gaussian(*rest[: len(Gaussian._fields)]), rest[len(Gaussian._fields) :]
        dtype = gaussian.strength.dtype
        grad_query, grad_key, grad_value = (torch.empty_like(tensor) for tensor in (query, key, value))
        grad_strength, grad_row, grad_column = (torch.empty_like(part) for part in gaussian[:3])
        # Softmax's backward pass subtracts sum_t P dP from dP, and that sum equals dO . O.
        expected = (grad_output.to(dtype) * output).sum(-1).transpose(1, 2).unsqueeze(2).contiguous()
        grad_output = grad_output.transpose(1, 2)

        for index, chunk in enumerate(_chunks(*query.shape[:3])):
            found = kept[3 * index : 3 * index + 3]
            probabilities, rows, columns = found or _probabilities(query, key, gaussian, chunk, ctx.scaling)
            grad_value[chunk] = torch.bmm(probabilities.to(value.dtype), grad_output[chunk])
            grad_scores = torch.bmm(value[chunk], grad_output[chunk].mT).to(dtype)
            grad_scores.sub_(expected[chunk]).mul_(probabilities)
            rounded = grad_scores.to(query.dtype)
            grad_key[chunk] = _product(rounded, query[chunk], ctx.scaling)
            grad_query[chunk] = _product(rounded.mT, key[chunk], ctx.scaling)

            weighted = _patch_keys(grad_scores, rows, columns).mul_(columns.unsqueeze(1)).mul_(rows.unsqueeze(2))
            by_row, by_column = weighted.sum(2), weighted.sum(1)
            grad_strength[chunk] = by_row.sum(1, keepdim=True)
            grad_row[chunk] = by_row.mul_(gaussian.row_offsets).sum(1, keepdim=True)
            grad_column[chunk] = by_column.mul_(gaussian.column_offsets).sum(1, keepdim=True)

        grad_rates = grad_row.mul_(gaussian.strength), grad_column.mul_(gaussian.strength)
        return grad_query, grad_key, grad_value, None, grad_strength, *grad_rates, None, None
