"""A description of an encoder's parts that is the same for every family of models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core.errors import UserError


class Readout(NamedTuple):
    """The config's `readout_blocks`, counted from 1, and `readout_smoothing`."""

    blocks: tuple[int, ...]
    smoothing: float = 0.0


@dataclass(kw_only=True)
class Backbone:
    """An encoder of any family, with what is needed to run it and to attach hooks to it."""

    encoder: nn.Module
    blocks: list[nn.Module]
    patch_size: tuple[int, int]  # the distance in pixels between the first block's patches
    num_channels: int
    projection: nn.Module | None = None  # the convolution that cuts the image into patches, if it is known
    num_prefix: int  # the number of tokens, such as CLS and registers, that come before the patches
    num_suffix: int = 0  # how many of those the model puts after the patches. Hooks see them first, like the others.
    added_tokens: dict[int, int] = field(default_factory=dict)  # by block: more tokens in front, such as EoMT's queries
    has_cls: bool  # whether the first prefix token is CLS
    pooled: Callable[[Tensor], Tensor]  # runs the encoder and returns one vector per image
    final_norm: Callable[[Tensor], Tensor] = field(default_factory=nn.Identity)  # the LayerNorm after the last block
    readout: Readout | None = None  # what dense tasks get; None means the last block, unsmoothed
    # Maps normalised tokens to the (images, heads, tokens) weights of an attention-pooling head.
    pooling_attention: Callable[[Tensor], Tensor] | None = None
    mixes_tokens_in_mlp: bool = False  # whether tokens also exchange information outside attention
    # Returns a Swin block's window size and shift on a grid. None means that attention is global.
    window_of: Callable[[Any, tuple[int, int]], tuple[int, int]] | None = None
    stages: int = 1  # the number of Swin stages; each one after the first halves the grid
    fixed_size: tuple[int, int] | None = None  # the (height, width) of an encoder that takes only one size
    needs_whole_patches: bool = False  # whether the encoder refuses a size that its patch size does not divide

    @property
    def is_windowed(self) -> bool:
        return self.window_of is not None

    @property
    def last_stride(self) -> tuple[int, int]:
        """The distance in pixels between the last block's patches."""
        scale = 2 ** (self.stages - 1)
        return self.patch_size[0] * scale, self.patch_size[1] * scale

    def covered_size(self, size: tuple[int, ...]) -> tuple[int, int]:
        """Return the part of an input's (height, width) that whole patches cover, such as 378 of 384 at patch 14."""
        height, width = self.last_stride
        return size[0] // height * height, size[1] // width * width

    def require_fit(self, pixel_values: Tensor) -> None:
        """Refuse a batch that the encoder cannot run on."""
        size = tuple(pixel_values.shape[2:])
        patch = self.patch_size
        if len(size) != 2 or pixel_values.shape[1] != self.num_channels:
            need = f"(batch, {self.num_channels}, height, width)"
        elif self.fixed_size and size not in (self.fixed_size, self.covered_size(self.fixed_size)):
            need = "exactly {}x{}".format(*self.fixed_size)
        elif size[0] < patch[0] or size[1] < patch[1]:
            need = "at least {}x{}".format(*patch)
        elif self.needs_whole_patches and size != self.covered_size(size):
            need = "whole patches of {}x{}".format(*patch)
        else:
            return
        shape = "x".join(map(str, pixel_values.shape[1:]))
        raise UserError(f"The model cannot run on {shape} inputs; it needs {need}.")
