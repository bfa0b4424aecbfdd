"""Attention with the Gaussian bias on the CPU, in memory that grows with the tokens and not with their square.

SDPA's fused CPU kernel gives no gradient for a mask. Here a few heads and queries are scored at a time, so that the
scores stay in cache; the bias is added in place from its factors; and the backward pass computes the probabilities
again, unless the sequence is so short that keeping them takes no more room than q, k, v and the output do.
Scores are (heads, keys, queries), as the factors are, so every elementwise loop runs along the queries.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gaussian_bias import Gaussian

SCORES_PER_CHUNK = 2**20
QUERIES_PER_CHUNK = 512


def is_short(query: Tensor) -> bool:
    """Say whether a head's tokens^2 scores take no more room than its queries, keys, values and output."""
    return query.shape[2] <= 4 * query.shape[3]


class _Chunk(NamedTuple):
    """`heads` gives a 3-D view of (batch, heads, ...): one head of several images, or several heads of one."""

    heads: tuple[Any, Any]
    queries: slice

    def of_rows(self, tensor: Tensor) -> Tensor:
        return tensor[self.heads][:, self.queries]

    def of_columns(self, tensor: Tensor) -> Tensor:
        return tensor[self.heads][..., self.queries]

    def of_gaussian(self, gaussian: Gaussian) -> Gaussian:
        return Gaussian(*map(self.of_columns, gaussian[:3]), *(offsets[:, self.queries] for offsets in gaussian[3:]))


def _shares(length: int, size: float) -> list[slice]:
    """Even slices of about `size`, with no sliver at the end."""
    size = -(-length // max(1, round(length / max(size, 1))))
    return [slice(start, start + size) for start in range(0, length, max(size, 1))]


def _chunks(batch: int, heads: int, tokens: int) -> Iterator[_Chunk]:
    queries = _shares(tokens, QUERIES_PER_CHUNK)
    size = SCORES_PER_CHUNK / (tokens * queries[0].stop)
    groups: Iterator[tuple[Any, Any]] = (
        product(_shares(batch, size), range(heads))
        if min(size, batch) >= min(size, heads)
        else product(range(batch), _shares(heads, size))
    )
    return (_Chunk(group, span) for group in groups for span in queries)


def _product(left: Tensor, right: Tensor, scaling: float) -> Tensor:
    """`bmm` times a number, which costs no pass of its own here."""
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scaling)


def _patch_keys(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A (heads, rows, columns, queries) view of the scores of patch keys."""
    grid = (rows.shape[1], columns.shape[1])
    return scores[:, -grid[0] * grid[1] :].unflatten(1, grid)


def _scores(
    query: Tensor, key: Tensor, gaussian: Gaussian, chunk: _Chunk, scaling: float
) -> tuple[Tensor, Tensor, Tensor]:
    """A chunk's biased scores, and the bias's two factors."""
    bells = chunk.of_gaussian(gaussian)
    rows, columns = bells.factors()
    scores = _product(key[chunk.heads], chunk.of_rows(query).mT, scaling).to(rows.dtype)
    _patch_keys(scores, rows, columns).addcmul_((bells.strength * rows).unsqueeze(2), columns.unsqueeze(1))
    return scores, rows, columns


def _accumulate(total: Tensor, chunk: _Chunk, part: Tensor) -> None:
    """Every span of queries adds to a key's gradient. The first one also clears it."""
    (total[chunk.heads].add_ if chunk.queries.start else total[chunk.heads].copy_)(part)


class LeanGaussianAttention(torch.autograd.Function):
    """softmax(q k^T * scaling + S) v, from (batch, heads, tokens, d) inputs to (batch, tokens, heads, d)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, *parts: Tensor) -> Tensor:
        batch, heads, tokens, width = query.shape
        gaussian = Gaussian(*parts)
        output, log_sums = value.new_empty(batch, tokens, heads, width), torch.empty_like(gaussian.strength)
        keeps = is_short(query) and any(ctx.needs_input_grad)
        kept: list[Tensor] = []
        for chunk in _chunks(batch, heads, tokens):
            scores, rows, columns = _scores(query, key, gaussian, chunk, scaling)
            # torch's softmax is several times slower than this along any axis but the last.
            peaks = scores.amax(1, keepdim=True)
            sums = scores.sub_(peaks).exp_().sum(1, keepdim=True)
            probabilities = scores.mul_(sums.reciprocal())
            chunk.of_columns(log_sums).copy_(sums.log_().add_(peaks))
            attended = torch.bmm(probabilities.to(value.dtype).mT, value[chunk.heads])
            chunk.of_rows(output.transpose(1, 2)).copy_(attended)
            kept += (probabilities, rows, columns) if keeps else ()
        ctx.scaling = scaling
        ctx.save_for_backward(query, key, value, output, log_sums, *parts, *kept)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums, *rest = ctx.saved_tensors
        gaussian, kept = Gaussian(*rest[: len(Gaussian._fields)]), rest[len(Gaussian._fields) :]
        dtype = gaussian.strength.dtype
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.empty_like(tensor, dtype=dtype) for tensor in (key, value))
        grad_strength, grad_row, grad_column = (torch.empty_like(part) for part in gaussian[:3])
        # Softmax's backward pass subtracts sum_t P dP from dP, and that sum equals dO . O.
        expected = (grad_output.to(dtype) * output).sum(-1).transpose(1, 2).unsqueeze(2).contiguous()
        grad_output = grad_output.transpose(1, 2)

        for index, chunk in enumerate(_chunks(*query.shape[:3])):
            if kept:
                probabilities, rows, columns = kept[3 * index : 3 * index + 3]
            else:
                scores, rows, columns = _scores(query, key, gaussian, chunk, ctx.scaling)
                probabilities = scores.sub_(chunk.of_columns(log_sums)).exp_()
            incoming = chunk.of_rows(grad_output)
            _accumulate(grad_value, chunk, torch.bmm(probabilities.to(value.dtype), incoming))
            grad_scores = torch.bmm(value[chunk.heads], incoming.mT).to(dtype)
            grad_scores.sub_(chunk.of_columns(expected)).mul_(probabilities)
            rounded = grad_scores.to(query.dtype)
            _accumulate(grad_key, chunk, _product(rounded, chunk.of_rows(query), ctx.scaling))
            chunk.of_rows(grad_query).copy_(_product(rounded.mT, key[chunk.heads], ctx.scaling))

            weighted = _patch_keys(grad_scores, rows, columns).mul_(columns.unsqueeze(1)).mul_(rows.unsqueeze(2))
            by_row, by_column = weighted.sum(2), weighted.sum(1)
            chunk.of_columns(grad_strength).copy_(by_row.sum(1, keepdim=True))
            for grad, sums, offsets in zip((grad_row, grad_column), (by_row, by_column), gaussian[3:], strict=True):
                chunk.of_columns(grad).copy_(sums.mul_(offsets[:, chunk.queries]).sum(1, keepdim=True))

        grad_rates = grad_row.mul_(gaussian.strength), grad_column.mul_(gaussian.strength)
        grad_inputs = grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)
        return *grad_inputs, None, grad_strength, *grad_rates, None, None
