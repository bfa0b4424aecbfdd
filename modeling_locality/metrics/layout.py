"""Describes where a layer's tokens lie in the image."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.errors import UserError


@dataclass(frozen=True)
class TokenLayout:
    """A layer's tokens: first the prefix tokens, then a grid of patches, row by row."""

    grid: tuple[int, int]  # (rows, columns)
    patch_size: tuple[int, int]  # the (height, width) in input pixels between neighbouring patch centres
    num_prefix: int = 0  # the number of CLS, distillation, register and Jumbo tokens
    has_cls: bool = False  # whether the first prefix token is CLS
    window: int | None = None  # the side of Swin's attention windows; None when every token attends to every other
    shift: int = 0  # how far Swin rolls the grid before cutting windows

    @property
    def num_patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def diagonal(self) -> float:
        """The distance in pixels between opposite corner patches."""
        return math.hypot((self.grid[0] - 1) * self.patch_size[0], (self.grid[1] - 1) * self.patch_size[1])

    @cached_property
    def members(self) -> Tensor:
        """The (windows, tokens) indices of the patches in each window, with -1 for padding. A ViT has one window."""
        patches = torch.arange(self.num_patches).view(self.grid)
        if self.window is None:
            return patches.view(1, -1)
        side = self.window
        patches = F.pad(patches, (0, -self.grid[1] % side, 0, -self.grid[0] % side), value=-1)
        patches = patches.roll((-self.shift, -self.shift), (0, 1))
        return patches.unfold(0, side, side).unfold(1, side, side).reshape(-1, side * side)

    @cached_property
    def distances(self) -> Tensor:
        """The (windows, tokens, tokens) distances in pixels between patch centres, in the unshifted image."""
        y = self.members // self.grid[1] * self.patch_size[0]
        x = self.members % self.grid[1] * self.patch_size[1]
        centres = torch.stack([y, x], dim=-1).float()
        return torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")

    def require_tokens(self, count: int, per_window: bool = False) -> None:
        expected = self.num_prefix + (self.members.shape[1] if per_window else self.num_patches)
        if count != expected:
            raise UserError(
                f"Got {count} tokens, but a {self.grid[0]}x{self.grid[1]} grid with {self.num_prefix} prefix tokens "
                f"has {expected}. The token layout is not the one given or detected."
            )
