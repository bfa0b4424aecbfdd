"""The readout: which blocks' patch tokens a dense task gets, and how far they are averaged over the grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .gaussian_bias import MIN_EXPONENT


def _smoothing_weights(length: int, deviation: float, like: Tensor) -> Tensor:
    """(length, length) Gaussian weights. Each row sums to 1, at the border too."""
    places = torch.arange(length, device=like.device, dtype=torch.float32)
    exponents = -0.5 * ((places[:, None] - places) / deviation) ** 2
    return exponents.clamp_min(MIN_EXPONENT).softmax(1).to(like.dtype)


def read_out(blocks: Sequence[Tensor], smoothing: float) -> Tensor:
    """Average normalised (batch, rows, columns, width) tokens over blocks, and then over `smoothing` patches."""
    patches = blocks[0] if len(blocks) == 1 else sum(blocks[1:], blocks[0]) / len(blocks)
    if not smoothing:
        return patches
    rows, columns = (_smoothing_weights(length, smoothing, patches) for length in patches.shape[1:3])
    return columns @ (rows @ patches.flatten(2)).view_as(patches)
