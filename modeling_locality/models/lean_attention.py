# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""Attention with the Gaussian bias on the CPU, in memory that grows with the tokens and not with their square.

SDPA's fused CPU kernel gives no gradient for a mask. So this scores a few heads and queries at a time, which keeps the
scores in cache, and adds the bias in place from its two factors. The backward pass recomputes the probabilities unless
the sequence is short. Scores are (heads, keys, queries), so that every elementwise loop runs along the queries.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .gaussian_bias import Gaussian, at_least_float32

SCORES_PER_CHUNK = 2**20
QUERIES_PER_CHUNK = 512
LOG2_E = math.log2(math.e)  # The softmax works in base 2, because torch's `exp` takes twice as long on an EPYC.


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, scale: float
) -> tuple[Tensor, Tensor]:
    """Return attention as its formula reads: the (batch, heads, tokens, d) output, and the probabilities."""
    scores = (query * scale) @ key.mT
    if mask is not None:
        scores = scores + mask
    probabilities = F.dropout(at_least_float32(scores).softmax(-1).to(value.dtype), dropout_p)
    return probabilities @ value, probabilities


def is_short(query: Tensor) -> bool:
    """Return whether a head's tokens^2 scores take no more room than its queries, keys, values and output."""
    return query.shape[2] <= 4 * query.shape[3]


class _Chunk(NamedTuple):
    """Some queries of either one head of several images, or several heads of one image."""

    heads: tuple[Any, Any]  # indexes (batch, heads, ...) tensors, and leaves three axes
    queries: slice

    def of_rows(self, tensor: Tensor) -> Tensor:
        return tensor[self.heads][:, self.queries]

    def of_columns(self, tensor: Tensor) -> Tensor:
        return tensor[self.heads][..., self.queries]

    def of_gaussian(self, gaussian: Gaussian) -> Gaussian:
        return Gaussian(
            self.of_columns(gaussian.strength),
            self.of_columns(gaussian.row_rate),
            self.of_columns(gaussian.column_rate),
            gaussian.row_offsets[:, self.queries],
            gaussian.column_offsets[:, self.queries],
        )


def _slices(length: int, size: float) -> list[slice]:
    """Cut `length` into even slices of about `size`."""
    count = max(1, round(length / max(size, 1)))
    step = max(1, math.ceil(length / count))
    return [slice(start, start + step) for start in range(0, length, step)]


def _chunks(batch: int, heads: int, tokens: int) -> Iterator[_Chunk]:
    queries = _slices(tokens, QUERIES_PER_CHUNK)
    size = SCORES_PER_CHUNK / (tokens * queries[0].stop)
    groups: Iterator[tuple[Any, Any]]
    if min(size, batch) >= min(size, heads):
        groups = product(_slices(batch, size), range(heads))
    else:
        groups = product(range(batch), _slices(heads, size))
    for group, span in product(groups, queries):
        yield _Chunk(group, span)


def _product(left: Tensor, right: Tensor, scaling: float) -> Tensor:
    """Return `bmm(left, right) * scaling`, without a second pass over the result."""
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scaling)


def _patch_keys(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return a (heads, rows, columns, queries) view of the scores whose keys are patches."""
    grid = (rows.shape[1], columns.shape[1])
    return scores[:, -grid[0] * grid[1] :].unflatten(1, grid)


def _scores(
    query: Tensor, key: Tensor, gaussian: Gaussian, chunk: _Chunk, scaling: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a chunk's scores with the bias added and times `LOG2_E`, and the bias's row and column factors."""
    gaussian = chunk.of_gaussian(gaussian)
    rows, columns = gaussian.factors()
    scores = _product(key[chunk.heads], chunk.of_rows(query).mT, scaling * LOG2_E).to(rows.dtype)
    scaled_rows = LOG2_E * gaussian.strength * rows
    _patch_keys(scores, rows, columns).addcmul_(scaled_rows.unsqueeze(2), columns.unsqueeze(1))
    return scores, rows, columns


def _accumulate(total: Tensor, chunk: _Chunk, part: Tensor) -> None:
    """Add a chunk's part to the gradient of the keys or values. The first chunk of queries overwrites it."""
    if chunk.queries.start == 0:
        total[chunk.heads].copy_(part)
    else:
        total[chunk.heads].add_(part)


def _differentiable_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients through the plain formula, so that they can be differentiated again."""
    query, key, value, _, _, strength, row_rate, column_rate, row_offsets, column_offsets = ctx.saved_tensors[:10]

    def attend(query: Tensor, key: Tensor, value: Tensor, strength: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        mask = Gaussian(strength, rows, columns, row_offsets, column_offsets).mask(query.dtype)
        return eager_attention(query, key, value, mask, 0.0, ctx.scaling)[0].transpose(1, 2)

    gradients = torch.func.vjp(attend, query, key, value, strength, row_rate, column_rate)[1](grad_output)
    return *gradients[:3], None, *gradients[3:], None, None


class LeanGaussianAttention(torch.autograd.Function):
    """Computes softmax(q k^T * scaling + bias) v, from (batch, heads, tokens, d) to (batch, tokens, heads, d)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, *parts: Tensor) -> Tensor:
        batch, heads, tokens, width = value.shape
        gaussian = Gaussian(*parts)
        output = value.new_empty(batch, tokens, heads, width)
        log_sums = torch.empty_like(gaussian.strength)
        kept: list[Tensor] = []
        for chunk in _chunks(batch, heads, tokens):
            scores, rows, columns = _scores(query, key, gaussian, chunk, scaling)
            # torch's softmax is several times slower than this along any axis but the last.
            peaks = scores.amax(1, keepdim=True)
            sums = scores.sub_(peaks).exp2_().sum(1, keepdim=True)
            probabilities = scores.mul_(sums.reciprocal())
            chunk.of_columns(log_sums).copy_(sums.log2_().add_(peaks))
            attended = torch.bmm(probabilities.to(value.dtype).mT, value[chunk.heads])
            chunk.of_rows(output.transpose(1, 2)).copy_(attended)
            if is_short(query) and any(ctx.needs_input_grad):
                kept += [probabilities, rows, columns]
        ctx.scaling = scaling
        ctx.save_for_backward(query, key, value, output, log_sums, *parts, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # `create_graph=True`, as for a Hessian-vector product
            return _differentiable_gradients(ctx, grad_output)
        query, key, value, output, log_sums, *rest = ctx.saved_tensors
        gaussian = Gaussian(*rest[: len(Gaussian._fields)])
        kept = rest[len(Gaussian._fields) :]
        dtype = gaussian.strength.dtype
        grad_query = torch.empty_like(query)
        grad_key = torch.empty_like(key, dtype=dtype)
        grad_value = torch.empty_like(value, dtype=dtype)
        grad_strength = torch.empty_like(gaussian.strength)
        grad_row = torch.empty_like(gaussian.row_rate)
        grad_column = torch.empty_like(gaussian.column_rate)
        # Softmax's backward pass subtracts sum_t P dP from dP, and that sum equals dO . O.
        expected = (grad_output.to(dtype) * output).sum(-1).transpose(1, 2).unsqueeze(2).contiguous()
        grad_output = grad_output.transpose(1, 2)

        for index, chunk in enumerate(_chunks(*query.shape[:3])):
            if kept:
                probabilities, rows, columns = kept[3 * index : 3 * index + 3]
            else:
                scores, rows, columns = _scores(query, key, gaussian, chunk, ctx.scaling)
                probabilities = scores.sub_(chunk.of_columns(log_sums)).exp2_()
            incoming = chunk.of_rows(grad_output)
            _accumulate(grad_value, chunk, torch.bmm(probabilities.to(value.dtype), incoming))
            grad_scores = torch.bmm(value[chunk.heads], incoming.mT).to(dtype)
            grad_scores.sub_(chunk.of_columns(expected)).mul_(probabilities)
            rounded = grad_scores.to(query.dtype)
            _accumulate(grad_key, chunk, _product(rounded, chunk.of_rows(query), ctx.scaling))
            chunk.of_rows(grad_query).copy_(_product(rounded.mT, key[chunk.heads], ctx.scaling))

            weighted = _patch_keys(grad_scores, rows, columns).mul_(columns.unsqueeze(1)).mul_(rows.unsqueeze(2))
            by_row = weighted.sum(2)
            by_column = weighted.sum(1)
            chunk.of_columns(grad_strength).copy_(by_row.sum(1, keepdim=True))
            by_row.mul_(gaussian.row_offsets[:, chunk.queries])
            by_column.mul_(gaussian.column_offsets[:, chunk.queries])
            chunk.of_columns(grad_row).copy_(by_row.sum(1, keepdim=True))
            chunk.of_columns(grad_column).copy_(by_column.sum(1, keepdim=True))

        grad_gaussian = (grad_strength, grad_row * gaussian.strength, grad_column * gaussian.strength, None, None)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None, *grad_gaussian
