"""What must be known about an encoder to observe it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from ..core.errors import UserError

# Called with a layer's queries, keys, additive mask and scaling, as it is about to attend.
AttentionHook = Callable[[Tensor, Tensor, Tensor | None, float | None], None]


class Readout(NamedTuple):
    """The config's `readout_blocks`, counted from 1, and `readout_smoothing`."""

    blocks: tuple[int, ...]
    smoothing: float = 0.0


@dataclass(kw_only=True)
class Backbone:
    """An encoder of any family, with its blocks and its prefix tokens.

    Attributes:
        projection: The convolution that cuts the image into patches.
        num_prefix: How many tokens come before the patches.
        has_cls: Whether the first of them is CLS.
        pooled: Runs the encoder and returns one vector per image.
        hook_attention: A context in which every attention call is shown to a listener.
        final_norm: The LayerNorm after the last block.
        readout: What dense tasks get, if that is not the last block as it is.
        pooling_attention: For an attention-pooling head, from normalised tokens to its (images, heads, tokens) weights.
        mixes_tokens_in_mlp: Whether tokens also exchange information outside attention.
        window_of: For Swin, a block's window and shift on a grid. None where attention is global.
        fixed_size: The only (height, width) that the encoder takes, if there is just one.
        needs_whole_patches: Whether it refuses a size that its patch does not divide.
    """

    encoder: nn.Module
    blocks: list[nn.Module]
    projection: nn.Conv2d
    num_prefix: int
    has_cls: bool
    pooled: Callable[[Tensor], Tensor]
    hook_attention: Callable[[AttentionHook], AbstractContextManager[object]] = None  # type: ignore[assignment]  # MOVED: drop this default
    listening: object = None  # MOVED
    final_norm: Callable[[Tensor], Tensor] = field(default_factory=nn.Identity)
    readout: Readout | None = None
    pooling_attention: Callable[[Tensor], Tensor] | None = None
    mixes_tokens_in_mlp: bool = False
    window_of: Callable[[nn.Module, tuple[int, int]], tuple[int, int]] | None = None
    fixed_size: tuple[int, int] | None = None
    needs_whole_patches: bool = False

    def __post_init__(self) -> None:  # MOVED
        self.hook_attention = self.hook_attention or self.listening  # type: ignore

    @property
    def is_windowed(self) -> bool:
        return self.window_of is not None

    @property
    def last_stride(self) -> tuple[int, int]:
        """The pixels between the last block's patches. Each stage of Swin after the first doubles them."""
        merged = 2 ** (len(self.encoder.config.depths) - 1) if self.is_windowed else 1  # type: ignore[union-attr, arg-type]
        return self.projection.stride[0] * merged, self.projection.stride[1] * merged

    def require_fit(self, pixel_values: Tensor) -> None:
        """Refuse a batch that the encoder cannot run on."""
        channels, *size = pixel_values.shape[1:]
        patch = self.projection.kernel_size
        if len(size) != 2 or channels != self.projection.in_channels:
            need = f"(batch, {self.projection.in_channels}, height, width)"
        elif self.fixed_size and tuple(size) != self.fixed_size:
            need = "exactly {}x{}".format(*self.fixed_size)
        elif size[0] < patch[0] or size[1] < patch[1]:
            need = "at least {}x{}".format(*patch)
        elif self.needs_whole_patches and (size[0] % patch[0] or size[1] % patch[1]):
            need = "whole patches of {}x{}".format(*patch)
        else:
            return
        raise UserError(
            f"The model cannot run on {'x'.join(map(str, pixel_values.shape[1:]))} inputs; it needs {need}."
        )
