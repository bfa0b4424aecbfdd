"""Swin's windows (arXiv 2103.14030): cutting a grid into them, and what their attention adds to its logits."""

import torch
from torch import Tensor, nn

_BLOCKED = -100.0  # the logit between tokens that only the roll made neighbours


def to_windows(maps: Tensor, window: int) -> Tensor:
    """(batch, rows, columns, width) -> (batch * windows, window^2, width)."""
    cut = maps.unflatten(2, (-1, window)).unflatten(1, (-1, window))
    return cut.transpose(2, 3).reshape(-1, window * window, maps.shape[-1])


def from_windows(windows: Tensor, window: int, rows: int, columns: int) -> Tensor:
    """The inverse of `to_windows`."""
    cut = windows.reshape(-1, rows // window, columns // window, window, window, windows.shape[-1])
    return cut.transpose(2, 3).reshape(-1, rows, columns, windows.shape[-1])


def shift_mask(maps: Tensor, window: int, shift: int) -> Tensor:
    """Return (windows, window^2, window^2) logits for a (batch, rows, columns, width) grid rolled back by `shift`."""
    rows, columns = (torch.arange(side, device=maps.device) >= side - shift for side in maps.shape[1:3])
    wrapped = 2 * rows[:, None] + columns  # whether a place came round from the top, from the left, or both
    sides = to_windows(wrapped[None, :, :, None], window)
    return (sides != sides.mT).to(maps.dtype) * _BLOCKED


class RelativePositionBias(nn.Module):
    """A learned logit for each head and each offset between two tokens of a window."""

    def __init__(self, num_heads: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, num_heads))

    def forward(self) -> Tensor:
        """Return (1, heads, window^2, window^2)."""
        table, window = self.relative_position_bias_table, self.window
        token = torch.arange(window * window, device=table.device)
        dy, dx = (place[:, None] - place + window - 1 for place in (token // window, token % window))
        return table[dy * (2 * window - 1) + dx].permute(2, 0, 1).contiguous()[None]
