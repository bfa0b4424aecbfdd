"""Hooks that see each block's queries, keys and output during a forward pass, for any family of models.

Block outputs come from torch's forward hooks. Queries and keys never leave the attention module, so they are caught
on their way into torch's SDPA by `SdpaHook`.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedModel

from ..core.compat import replaced
from ..core.devices import evaluating, to_model
from ..core.errors import UserError
from ..metrics.layout import TokenLayout
from ..models import Gaussian
from .backbone import Backbone
from .compat import using_attention

MAX_TOKENS = 20_000  # The table of distances between this many tokens takes 1.6 GB.


# This is transformers' SDPA under another name. Under "sdpa", the code in older checkpoints never calls it.
_PLAIN_SDPA = "locality_plain_sdpa"
AttentionInterface.register(_PLAIN_SDPA, AttentionInterface()["sdpa"])
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@contextmanager
def using_sdpa(model: nn.Module) -> Iterator[None]:
    """Make the attention of transformers' and timm's models call torch's SDPA inside a `with` block."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                stack.enter_context(using_attention(module.config, _PLAIN_SDPA))
            if hasattr(module, "fused_attn"):
                stack.enter_context(replaced(module, "fused_attn", True))
        yield


def first_tensor(values: object) -> Any:
    """Return the tokens among a module's arguments or results."""
    if isinstance(values, tuple | list):
        return next((value for value in values if isinstance(value, Tensor)), None)
    return values if isinstance(values, Tensor) else None


class SdpaHook(TorchFunctionMode):
    """A context that calls `hook` with the queries, keys, mask and scaling of each attention.

    It sees torch's SDPA and `MultiheadAttention`, and our `gaussian_attention`.
    """

    def __init__(self, hook: Callable[[Tensor, Tensor, Tensor | None, float], None]) -> None:
        super().__init__()
        self.hook = hook

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
            query, key, mask = given["query"], given["key"], given.get("attn_mask")
            if given.get("is_causal"):
                mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
            self.hook(query, key, mask, given.get("scale") or query.shape[-1] ** -0.5)
        elif getattr(func, "__name__", "") == "gaussian_attention":  # by name, as remote code has its own copy
            query, key, _, gaussian = args
            self.hook(query, key, gaussian.mask(query.dtype), kwargs["scale"] or query.shape[-1] ** -0.5)
        elif func is F.multi_head_attention_forward:
            self._on_multi_head_attention(**inspect.signature(func).bind(*args, **kwargs).arguments)
        return func(*args, **kwargs)

    def _on_multi_head_attention(self, query: Tensor, key: Tensor, num_heads: int, **given: Any) -> None:
        """Project (tokens, batch, width) inputs as `MultiheadAttention` does, whose own call of SDPA is hidden."""
        if given["in_proj_weight"] is None:  # The keys have another width, so this is not self-attention.
            return
        biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
        query, key = (
            F.linear(tokens, weight, bias).unflatten(-1, (num_heads, -1)).permute(1, 2, 0, 3)
            for tokens, weight, bias in zip((query, key), given["in_proj_weight"].chunk(3), biases, strict=False)
        )
        mask = given["attn_mask"]
        if mask is not None and mask.ndim == 3:
            mask = mask.unflatten(0, query.shape[:2])
        self.hook(query, key, mask, query.shape[-1] ** -0.5)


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
        self._num_images, _, height, width = pixel_values.shape
        self._grid = (height // backbone.patch_size[0], width // backbone.patch_size[1])
        count = math.prod(self._grid)
        if self._needs_attention and not backbone.is_windowed and count > MAX_TOKENS:
            raise UserError(f"These images make {count} patches, and the limit is {MAX_TOKENS}. Use a smaller size.")
        with evaluating(backbone.encoder), ExitStack() as stack:
            if backbone.projection is not None:
                stack.enter_context(backbone.projection.register_forward_hook(self._after_projection))
            for layer, block in enumerate(backbone.blocks):
                stack.enter_context(
                    block.register_forward_pre_hook(partial(self._before_block, layer), with_kwargs=True)
                )
                stack.enter_context(block.register_forward_hook(partial(self._after_block, layer)))
                for module in gaussian_modules(block):
                    stack.enter_context(module.register_forward_hook(partial(self._after_gaussian, layer)))
            if self._needs_attention:
                stack.enter_context(using_sdpa(backbone.encoder))
                stack.enter_context(SdpaHook(self._on_attention))
            pooled = backbone.pooled(to_model(pixel_values, backbone.encoder))
        depth = len(backbone.blocks)
        if self._needs_attention and self._attended != list(range(depth)):
            raise UserError(f"Cannot analyse this model: saw {len(self._attended)} attention calls in {depth} blocks.")
        return pooled

    def _after_projection(self, module: nn.Module, inputs: tuple, output: Tensor) -> None:
        self._grid = (output.shape[2], output.shape[3])  # The model may have padded the image.
        for hook in self.hooks:
            hook.on_patches(output)

    def _before_block(self, layer: int, block: nn.Module, args: tuple, kwargs: dict) -> None:
        backbone = self.backbone
        tokens = first_tensor((*args, *kwargs.values()))
        self._layer = layer
        grid = self._grid
        height, width = backbone.patch_size
        windows = {}
        if backbone.window_of is not None:
            # Each Swin stage halves the grid, so halve it until it matches this block's number of tokens.
            while math.prod(grid) > tokens.shape[1]:
                grid = (math.ceil(grid[0] / 2), math.ceil(grid[1] / 2))
                height *= 2
                width *= 2
            windows["window"], windows["shift"] = backbone.window_of(block, grid)
        added = backbone.added_tokens.get(layer, 0)
        prefix = {"num_prefix": backbone.num_prefix + added, "has_cls": backbone.has_cls}
        self.layouts[layer] = self._make_layout(grid=grid, patch_size=(height, width), **prefix, **windows)
        if layer == 0 and backbone.projection is None:
            patches = self._reordered(tokens, 1)[:, backbone.num_prefix :].mT.unflatten(2, grid)
            for hook in self.hooks:
                hook.on_patches(patches)

    def _reordered(self, tensor: Tensor, dim: int) -> Tensor:
        """Return the tokens in the order that hooks expect: CLS first, and the patches last."""
        assert self._layer is not None
        added = self.backbone.added_tokens.get(self._layer, 0)
        suffix = self.backbone.num_suffix
        if not (added or suffix):
            return tensor
        prefix = self.backbone.num_prefix - suffix
        sizes = [added, prefix, tensor.shape[dim] - added - prefix - suffix, suffix]
        added_tokens, prefix_tokens, patches, suffix_tokens = tensor.split(sizes, dim)
        return torch.cat([prefix_tokens, added_tokens, suffix_tokens, patches], dim)

    def _after_gaussian(self, layer: int, module: nn.Module, inputs: tuple, gaussian: Gaussian) -> None:
        num_patches = len(gaussian.row_offsets) * len(gaussian.column_offsets)
        variances = -0.5 / torch.cat([gaussian.row_rate, gaussian.column_rate], dim=2).mT
        for hook in self.hooks:
            hook.on_gaussians(layer, variances[:, :, -num_patches:], gaussian.strength[:, :, 0, -num_patches:])

    def _on_attention(self, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None:
        if self._layer is None:  # Attention outside the blocks belongs to a pooling head.
            return
        layout = self.layouts[self._layer]
        layout.require_tokens(key.shape[-2], per_window=True)
        if query.ndim == 3:  # The heads are folded into the batch.
            query, key = (tensor.unflatten(0, (self._num_images, -1)) for tensor in (query, key))
        query, key = self._reordered(query, 2), self._reordered(key, 2)
        if mask is not None:
            mask = mask.expand(*mask.shape[:-2], key.shape[2], key.shape[2])
            mask = self._reordered(self._reordered(mask, -1), -2)
        self._attended.append(self._layer)
        call = AttentionCall(query, key, mask, scaling, layout)
        for hook in self.hooks:
            hook.on_attention(self._layer, call)

    def _after_block(self, layer: int, block: nn.Module, inputs: tuple, output: Tensor | tuple) -> None:
        hidden_states = self._reordered(first_tensor(output), 1)
        self._layer = None
        self.layouts[layer].require_tokens(hidden_states.shape[1])
        for hook in self.hooks:
            hook.on_block(layer, hidden_states, self.layouts[layer])
