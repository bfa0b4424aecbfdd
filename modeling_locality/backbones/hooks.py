"""Hooks that see each block's queries, keys and output during a forward pass, for any family of models.

Block outputs come from torch's forward hooks. Queries and keys never leave the attention module, so they are caught
on their way into torch's SDPA by `SdpaHook`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..metrics.layout import TokenLayout
from ..models import Gaussian
from .backbone import Backbone

MAX_TOKENS = 20_000  # The table of distances between this many tokens takes 1.6 GB.


class SdpaHook(TorchFunctionMode):
    """A context that calls `hook` with the queries, keys, mask and scaling of each call of torch's SDPA."""

    def __init__(self, hook: Callable[[Tensor, Tensor, Tensor | None, float], None]) -> None:
        super().__init__()
        self.hook = hook

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            query, key = args[:2]
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self.hook(query, key, mask, kwargs.get("scale") or query.shape[-1] ** -0.5)
        return func(*args, **kwargs)


@dataclass(frozen=True)
class AttentionCall:
    """The inputs of one block's attention. `query` and `key` are (images * windows, heads, tokens, head width)."""

    query: Tensor
    key: Tensor
    mask: Tensor | None
    scaling: float
    layout: TokenLayout

    @property
    def num_images(self) -> int:
        return len(self.query) // len(self.layout.members)

    def logits(self, images: slice, queries: slice) -> Tensor:
        """Return float32 logits of shape (images, windows, heads, queries, keys), with any bias included."""

        def select_images(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (self.num_images, -1))[images]

        with torch.autocast(self.query.device.type, enabled=False):
            query = select_images(self.query)[..., queries, :].float() * self.scaling
            logits = query @ select_images(self.key).float().mT
        if self.mask is None:
            return logits
        mask = select_images(self.mask.expand(*self.query.shape[:3], self.key.shape[2]))[..., queries, :]
        if mask.dtype == torch.bool:
            return logits.masked_fill_(~mask, -torch.inf)
        return logits.add_(mask)


class Hook:
    """The base class of the hooks that `HookedModel` calls. A subclass overrides the events that it needs."""

    def on_patches(self, embeddings: Tensor) -> None:
        """Receive the (images, width, rows, columns) patch embeddings, before positions are added."""

    def on_gaussians(self, layer: int, variances: Tensor, strengths: Tensor) -> None:
        """Receive the Gaussian bias of each patch, before that block's attention.

        `strengths` is (images * windows, heads, patches). `variances` has a last axis of 2, for rows and columns.
        """

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        """Receive a block's queries and keys."""

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        """Receive a block's (images, tokens, width) output, before any final LayerNorm."""


def gaussian_modules(module: nn.Module) -> list[nn.Module]:
    # The class is matched by name, because a model that was loaded as remote code has its own copy of it.
    return [part for part in module.modules() if type(part).__name__ == "GaussianBias"]


class HookedModel:
    """Runs a backbone with hooks attached. After each call, the model is exactly as it was before."""

    def __init__(self, backbone: Backbone, hooks: Sequence[Hook]) -> None:
        self.backbone = backbone
        self.hooks = hooks
        self.layouts: dict[int, TokenLayout] = {}
        self._make_layout = cache(TokenLayout)  # Blocks with equal layouts share one table of distances.
        self._needs_attention = any(type(hook).on_attention is not Hook.on_attention for hook in hooks)

    def __call__(self, pixel_values: Tensor) -> Tensor:
        """Run one batch, and return its pooled vectors."""
        backbone = self.backbone
        self._layer: int | None = None
        self._attended: list[int] = []
        backbone.require_fit(pixel_values)
        with evaluating(backbone.encoder), ExitStack() as stack:
            stack.enter_context(backbone.projection.register_forward_hook(self._after_projection))
            for layer, block in enumerate(backbone.blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(self._before_block, layer)))
                stack.enter_context(block.register_forward_hook(partial(self._after_block, layer)))
                for module in gaussian_modules(block):
                    stack.enter_context(module.register_forward_hook(partial(self._after_gaussian, layer)))
            if self._needs_attention:
                stack.enter_context(backbone.using_sdpa())
                stack.enter_context(SdpaHook(self._on_attention))
            pooled = backbone.pooled(to_model(pixel_values, backbone.encoder))
        depth = len(backbone.blocks)
        if self._needs_attention and self._attended != list(range(depth)):
            raise UserError(f"Cannot analyse this model: saw {len(self._attended)} attention calls in {depth} blocks.")
        return pooled

    def _after_projection(self, module: nn.Module, inputs: tuple, output: Tensor) -> None:
        self._grid = (output.shape[2], output.shape[3])
        count = math.prod(self._grid)
        if self._needs_attention and not self.backbone.is_windowed and count > MAX_TOKENS:
            raise UserError(f"These images make {count} patches, and the limit is {MAX_TOKENS}. Use a smaller size.")
        for hook in self.hooks:
            hook.on_patches(output)

    def _before_block(self, layer: int, block: nn.Module, inputs: tuple) -> None:
        backbone = self.backbone
        self._layer = layer
        grid = self._grid
        height, width = backbone.projection.stride
        windows = {}
        if backbone.window_of is not None:
            # Each Swin stage halves the grid, so halve it until it matches this block's number of tokens.
            while math.prod(grid) > inputs[0].shape[1]:
                grid = (math.ceil(grid[0] / 2), math.ceil(grid[1] / 2))
                height *= 2
                width *= 2
            windows["window"], windows["shift"] = backbone.window_of(block, grid)
        self.layouts[layer] = self._make_layout(
            grid=grid, patch_size=(height, width), num_prefix=backbone.num_prefix, has_cls=backbone.has_cls, **windows
        )

    def _after_gaussian(self, layer: int, module: nn.Module, inputs: tuple, gaussian: Gaussian) -> None:
        num_patches = len(gaussian.row_offsets) * len(gaussian.column_offsets)
        variances = -0.5 / torch.cat([gaussian.row_rate, gaussian.column_rate], dim=2).mT
        for hook in self.hooks:
            hook.on_gaussians(layer, variances[:, :, -num_patches:], gaussian.strength[:, :, 0, -num_patches:])

    def _on_attention(self, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None:
        if self._layer is None:  # Attention outside the blocks belongs to a pooling head.
            return
        layout = self.layouts[self._layer]
        layout.require_tokens(key.shape[2], per_window=True)
        self._attended.append(self._layer)
        call = AttentionCall(query, key, mask, scaling, layout)
        for hook in self.hooks:
            hook.on_attention(self._layer, call)

    def _after_block(self, layer: int, block: nn.Module, inputs: tuple, output: Tensor | tuple) -> None:
        self._layer = None
        hidden_states = output[0] if isinstance(output, tuple) else output
        self.layouts[layer].require_tokens(hidden_states.shape[1])
        for hook in self.hooks:
            hook.on_block(layer, hidden_states, self.layouts[layer])
