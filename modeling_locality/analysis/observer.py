"""Running a model while showing each layer's queries, keys and output to watchers. Nothing is measured here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..errors import UserError, as_user_error
from ..inference.devices import evaluating, to_model
from ..metrics.layout import TokenLayout
from .subjects import Subject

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


_Listener = Callable[[Tensor, Tensor, Tensor | None, float | None], None]
_BACKEND = "locality_observer"
_listener: ContextVar[_Listener | None] = ContextVar(_BACKEND, default=None)


def _observed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    if (listener := _listener.get()) is not None:
        listener(query, key, attention_mask, kwargs.get("scaling"))
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(_BACKEND, _observed_attention)


class _CatchAttention(TorchFunctionMode):
    """timm has no attention interface, so its calls to SDPA are caught on their way."""

    def __init__(self, listener: _Listener) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.listener(args[0], args[1], args[3] if len(args) > 3 else kwargs.get("attn_mask"), kwargs.get("scale"))
        return func(*args, **kwargs)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Observer:
    """Call it on a batch to run the model past the watchers. After every call the model is exactly as it was."""

    def __init__(self, subject: Subject, watchers: Sequence[Watcher]) -> None:
        self.subject, self.watchers = subject, watchers
        self.layouts: dict[int, TokenLayout] = {}
        self._make_layout = cache(TokenLayout)  # equal layouts share their table of distances
        self._wants_attention = any(type(watcher).on_attention is not Watcher.on_attention for watcher in watchers)

    def __call__(self, pixel_values: Tensor) -> Tensor:
        """Returns the pooled vectors."""
        subject = self.subject
        self._layer: int | None = None
        self._attended: list[int] = []
        size = "x".join(map(str, pixel_values.shape[1:]))
        with ExitStack() as stack:
            stack.enter_context(evaluating(subject.encoder))
            stack.enter_context(subject.projection.register_forward_hook(self._after_projection))
            for layer, block in enumerate(subject.blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(self._before_block, layer)))
                stack.enter_context(block.register_forward_hook(partial(self._after_block, layer)))
                if subject.is_windowed:  # Swin shrinks these for good when it meets a small input
                    for name in ("window_size", "shift_size"):
                        stack.enter_context(_replaced(block, name, getattr(block, name)))
            if self._wants_attention:
                self._listen(stack)
            with as_user_error(f"The model cannot run on {size} inputs", AssertionError):
                pooled = subject.pooled(to_model(pixel_values, subject.encoder))
        if self._wants_attention and self._attended != list(range(len(subject.blocks))):
            raise UserError(
                f"Cannot observe this model: saw {len(self._attended)} attention calls in its "
                f"{len(subject.blocks)} blocks."
            )
        return pooled

    def _listen(self, stack: ExitStack) -> None:
        if self.subject.config is None:
            for block in self.subject.blocks:
                stack.enter_context(_replaced(block.attn, "fused_attn", True))
            stack.enter_context(_CatchAttention(self._on_attention))
        else:
            stack.enter_context(_replaced(self.subject.config, "_attn_implementation", _BACKEND))
            stack.callback(_listener.reset, _listener.set(self._on_attention))

    def _after_projection(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._grid = (output.shape[2], output.shape[3])
        tokens = self._grid[0] * self._grid[1]
        if self._wants_attention and not self.subject.is_windowed and tokens > MAX_TOKENS:
            raise UserError(
                f"These images make {tokens} patches; analysis takes up to {MAX_TOKENS}. Use a smaller size."
            )
        for watcher in self.watchers:
            watcher.on_patches(output)

    def _before_block(self, layer: int, block: Any, inputs: Any) -> None:
        self._layer = layer
        if not self.subject.is_windowed:
            self._set_layout(layer, self._grid, 1)
            return
        # Each Swin stage halves the grid. A block settles its window and shift once it knows its grid.
        grid, scale = self._grid, 1
        while grid[0] * grid[1] > inputs[0].shape[1]:
            grid, scale = (-(-grid[0] // 2), -(-grid[1] // 2)), 2 * scale
        if self.subject.config.model_type == "swin":
            if min(grid) < block.window_size:
                raise UserError("These images are too small for this Swin: a stage's grid is narrower than its window.")
            block.set_shift_and_window_size(grid)
        self._set_layout(layer, grid, scale, window=int(block.window_size), shift=int(block.shift_size))

    def _set_layout(self, layer: int, grid: tuple[int, int], scale: int, **windows: int) -> None:
        height, width = self.subject.projection.stride
        self.layouts[layer] = self._make_layout(
            grid=grid,
            patch_size=(height * scale, width * scale),
            num_prefix=self.subject.num_prefix,
            has_cls=self.subject.has_cls,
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

    def _after_block(self, layer: int, block: nn.Module, inputs: Any, output: Any) -> None:
        self._layer = None
        hidden_states = output[0] if isinstance(output, tuple) else output
        self.layouts[layer].require_tokens(hidden_states.shape[1])
        for watcher in self.watchers:
            watcher.on_block(layer, hidden_states, self.layouts[layer])
