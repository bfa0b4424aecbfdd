"""Running a model while showing each layer's queries, keys and output to watchers. Nothing is measured here."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..metrics.layout import TokenLayout

MAX_TOKENS = 20_000  # the table of distances between them takes 1.6 GB


@dataclass(frozen=True)
class AttentionCall:
    """One layer's attention inputs: (images * windows, heads, tokens, d) each, and any additive mask."""

    query: Tensor
    key: Tensor
    mask: Tensor | None
    scaling: float
    layout: TokenLayout

    @property
    def num_images(self) -> int:
        return len(self.query) // len(self.layout.members)

    def logits(self, images: slice, queries: slice) -> Tensor:
        """(images, windows, heads, queries, keys) in float32, with any bias included."""

        def part(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (self.num_images, -1))[images]

        with torch.autocast(self.query.device.type, enabled=False):
            logits = (part(self.query)[..., queries, :].float() * self.scaling) @ part(self.key).float().mT
        if self.mask is None:
            return logits
        mask = part(self.mask.expand(*self.query.shape[:3], self.key.shape[2]))[..., queries, :]
        return logits.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else logits.add_(mask)


class Watcher:
    """Override what is of interest. The tensors are only valid during the call."""

    def on_patches(self, embeddings: Tensor) -> None:
        """The patch embedding's (images, width, rows, columns) output, before positions are added."""

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        """A layer is about to attend."""

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        """A block's (images, tokens, width) output, before any final LayerNorm."""


class Observer:
    """Call it on a batch to run the model past the watchers. After every call the model is exactly as it was."""

    def __init__(self, backbone: Backbone, watchers: Sequence[Watcher]) -> None:
        self.backbone, self.watchers = backbone, watchers
        self.layouts: dict[int, TokenLayout] = {}
        self._make_layout = cache(TokenLayout)  # equal layouts share their table of distances
        self._wants_attention = any(type(watcher).on_attention is not Watcher.on_attention for watcher in watchers)

    def __call__(self, pixel_values: Tensor) -> Tensor:
        """Returns the pooled vectors."""
        backbone = self.backbone
        self._layer: int | None = None
        self._attended: list[int] = []
        backbone.require_fit(pixel_values)
        with ExitStack() as stack:
            stack.enter_context(evaluating(backbone.encoder))
            stack.enter_context(backbone.projection.register_forward_hook(self._after_projection))
            for layer, block in enumerate(backbone.blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(self._before_block, layer)))
                stack.enter_context(block.register_forward_hook(partial(self._after_block, layer)))
            if self._wants_attention:
                stack.enter_context(backbone.listening(self._on_attention))
            pooled = backbone.pooled(to_model(pixel_values, backbone.encoder))
        if self._wants_attention and self._attended != list(range(len(backbone.blocks))):
            raise UserError(
                f"Cannot observe this model: saw {len(self._attended)} attention calls in its "
                f"{len(backbone.blocks)} blocks."
            )
        return pooled

    def _after_projection(self, module: nn.Module, inputs: tuple, output: Tensor) -> None:
        self._grid = (output.shape[2], output.shape[3])
        tokens = self._grid[0] * self._grid[1]
        if self._wants_attention and not self.backbone.is_windowed and tokens > MAX_TOKENS:
            raise UserError(
                f"These images make {tokens} patches; analysis takes up to {MAX_TOKENS}. Use a smaller size."
            )
        for watcher in self.watchers:
            watcher.on_patches(output)

    def _before_block(self, layer: int, block: nn.Module, inputs: tuple) -> None:
        self._layer = layer
        if self.backbone.window_of is None:
            self._set_layout(layer, self._grid, 1)
            return
        # Each Swin stage halves the grid. A block settles its window and shift once it knows its grid.
        grid, scale = self._grid, 1
        while grid[0] * grid[1] > inputs[0].shape[1]:
            grid, scale = (-(-grid[0] // 2), -(-grid[1] // 2)), 2 * scale
        window, shift = self.backbone.window_of(block, grid)
        self._set_layout(layer, grid, scale, window=window, shift=shift)

    def _set_layout(self, layer: int, grid: tuple[int, int], scale: int, **windows: int) -> None:
        height, width = self.backbone.projection.stride
        self.layouts[layer] = self._make_layout(
            grid=grid,
            patch_size=(height * scale, width * scale),
            num_prefix=self.backbone.num_prefix,
            has_cls=self.backbone.has_cls,
            **windows,
        )

    def _on_attention(self, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float | None) -> None:
        if self._layer is None:  # a pooling head
            return
        layout = self.layouts[self._layer]
        layout.require_tokens(key.shape[2], per_window=True)
        self._attended.append(self._layer)
        call = AttentionCall(query, key, mask, scaling or query.shape[-1] ** -0.5, layout)
        for watcher in self.watchers:
            watcher.on_attention(self._layer, call)

    def _after_block(self, layer: int, block: nn.Module, inputs: tuple, output: Tensor | tuple) -> None:
        self._layer = None
        hidden_states = output[0] if isinstance(output, tuple) else output
        self.layouts[layer].require_tokens(hidden_states.shape[1])
        for watcher in self.watchers:
            watcher.on_block(layer, hidden_states, self.layouts[layer])
