"""Works out an unknown ViT's blocks, grid and prefix tokens from one forward pass."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from ..core.devices import evaluating, to_model
from ..core.errors import UserError, blaming_input
from ..core.options import Options, Size
from ..models import as_pair
from .backbone import Backbone
from .hooks import SdpaHook, first_tensor, using_sdpa


@dataclass(kw_only=True, frozen=True)
class LayoutHints(Options):
    """What the user says about a model, where a forward pass leaves it open."""

    blocks: Sequence[nn.Module] | None = None
    grid: Size | None = None
    num_prefix_tokens: NonNegativeInt | None = None


NO_HINTS = LayoutHints()


@dataclass(eq=False)
class _Call:
    """One call of a module. Only the tensors of convolutions, norms and modules with attention are kept."""

    module: nn.Module
    input: Any  # the first tensor among its arguments, or None
    output: Any = None

    @property
    def maps_tokens_to_tokens(self) -> bool:
        return self.input is not None and self.output is not None and self.input.shape == self.output.shape


class _Trace:
    """The modules that a forward pass called, and those that were running at each self-attention."""

    def __init__(self, model: nn.Module, run: Callable[[Tensor], object], images: Tensor) -> None:
        self.calls: list[_Call] = []
        self.stacks: list[list[_Call]] = []
        self.stem: list[_Call] = []  # the calls before the first attention
        self._running: list[_Call] = []
        with evaluating(model), using_sdpa(model), SdpaHook(self._on_attention), ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            size = "x".join(map(str, images.shape[1:]))
            advice = f"Cannot analyse this model, which fails on {size} `pixel_values` (see `image_size`)"
            with blaming_input(advice, RuntimeError, ValueError, TypeError, AssertionError):
                run(to_model(images, model))

    def _enter(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        self._running.append(_Call(module, first_tensor((*args, *kwargs.values()))))

    def _leave(self, module: nn.Module, args: tuple, output: object) -> None:
        call = self._running.pop()
        is_norm = "norm" in type(module).__name__.lower()
        if is_norm or not self.stacks or any(call in stack for stack in self.stacks):
            call.output = first_tensor(output)
            (self.calls if self.stacks else self.stem).append(call)

    def _on_attention(self, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None:
        if query.shape[-2] == key.shape[-2]:  # Other attention belongs to a pooling head.
            self.stacks.append(list(self._running))


def trace_backbone(
    model: nn.Module, run: Callable[[Tensor], object], shape: Sequence[int], hints: LayoutHints
) -> Backbone:
    """Describe `model`, which `run` calls on `pixel_values` of this (channels, height, width).

    The pass has three images: noise, other noise, and the first with its top right corner changed. Tokens that are the
    same in all three are not patches, and the corner shows whether the patches come row by row.
    """
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    images[2] = images[0]
    images[2, :, 0, -1] += 100
    trace = _Trace(model, run, images)
    blocks = _find_blocks(model, trace, hints.blocks)
    tokens = blocks[0].input
    is_patch = ~torch.isclose(tokens[0], tokens[1], rtol=1e-4, atol=1e-6).all(-1)
    size = (shape[1], shape[2])
    grid = _find_grid(trace, size, shape[0], int(is_patch.sum()), tokens.shape[1], hints)
    num_others = tokens.shape[1] - math.prod(grid)
    first_patch = hints.num_prefix_tokens
    if first_patch is None:
        if is_patch.sum() != math.prod(grid):
            raise UserError(f"Cannot tell which {num_others} of the tokens are not patches. Give `num_prefix_tokens`.")
        first_patch = int(is_patch.nonzero()[0])
    corner = int((tokens[2] - tokens[0])[first_patch:][: math.prod(grid)].float().norm(dim=-1).argmax())
    if first_patch > num_others or (corner != grid[1] - 1 and size[1] % grid[1] == 0):
        raise UserError(
            f"This model's {tokens.shape[1]} tokens are not {first_patch} prefix tokens followed by a "
            f"{grid[0]}x{grid[1]} grid, row by row. Give its `grid` and `num_prefix_tokens`."
        )
    if hints.blocks is None:
        _require_chain(blocks)

    final_norms = [call.module for call in trace.calls if call.input is blocks[-1].output]
    strides = [call.module.stride for call in trace.stem if isinstance(call.module, nn.Conv2d)]
    is_one_convolution = len(strides) == 1 and hints.grid is None
    takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    backbone = Backbone(
        encoder=model,
        blocks=[call.module for call in blocks],
        patch_size=as_pair(strides[0]) if is_one_convolution else (size[0] // grid[0], size[1] // grid[1]),
        num_channels=shape[0],
        num_prefix=num_others,
        num_suffix=num_others - first_patch,
        added_tokens={index: call.input.shape[1] - tokens.shape[1] for index, call in enumerate(blocks)},
        has_cls=first_patch > 0,
        pooled=lambda pixel_values: _pooled(backbone, run, pixel_values),
        final_norm=final_norms[0] if final_norms else nn.Identity(),
        fixed_size=None if takes_any_size and is_one_convolution else size,
    )
    return backbone


def _find_blocks(model: nn.Module, trace: _Trace, given: Sequence[nn.Module] | None) -> list[_Call]:
    """Return, for each self-attention, the call of the largest module that holds only it and maps tokens to tokens."""
    if not trace.stacks:
        raise UserError(
            f"Cannot analyse {type(model).__name__}: it never calls torch's `scaled_dot_product_attention` or "
            "`MultiheadAttention`, or our `gaussian_attention`, on its tokens."
        )
    counts = Counter(call for stack in trace.stacks for call in stack)
    containers = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    listed = {child for container in containers for child in container}
    blocks = []
    for stack in trace.stacks:
        fitting = [call for call in stack if counts[call] == 1 and call.maps_tokens_to_tokens]
        if given is not None:
            blocks += [call for call in fitting if call.module in given]
        else:  # With only one block, whatever holds it also has only one attention.
            blocks += ([call for call in fitting if call.module in listed] or fitting)[:1]
    shapes = [call.input.shape for call in blocks]
    if len(blocks) != len(trace.stacks if given is None else given) or any(len(s) != 3 or s[0] != 3 for s in shapes):
        raise UserError(
            f"Cannot analyse {type(model).__name__}: each of its `blocks` must be a module that takes and returns "
            "(batch, tokens, width), and that attends once."
        )
    return blocks


def _find_grid(
    trace: _Trace, size: tuple[int, int], channels: int, num_patches: int, num_tokens: int, hints: LayoutHints
) -> tuple[int, int]:
    """Return the grid of the last convolution before the blocks, or of a linear layer over square patches."""
    if hints.grid is not None:
        return as_pair(hints.grid)
    for call in reversed(trace.stem):
        if isinstance(call.module, nn.Conv2d) and call.output is not None:
            grid = (call.output.shape[2], call.output.shape[3])
        elif isinstance(call.module, nn.Linear):
            side = max(math.isqrt(call.module.in_features // channels), 1)
            grid = (size[0] // side, size[1] // side)
            if channels * side**2 != call.module.in_features:
                continue
        else:
            continue
        if math.prod(grid) == num_patches or (num_patches == num_tokens and 0 < math.prod(grid) <= num_tokens):
            return grid
    raise UserError(f"Cannot tell how this model's {num_patches} patches lie in the image. Give its `grid`.")


def _require_chain(blocks: list[_Call]) -> None:
    """Refuse blocks whose output is not what the next one gets, since token norms would be of something else."""
    for before, after in pairwise(blocks):
        if not torch.equal(before.output, after.input[:, -before.output.shape[1] :]):
            raise UserError(
                f"Cannot find this model's blocks: what one {type(before.module).__name__} returns is not what the "
                "next one gets. Give `blocks`: the modules that each return the tokens, with the residual added."
            )


def _pooled(backbone: Backbone, run: Callable[[Tensor], object], pixel_values: Tensor) -> Tensor:
    """Return the model's own `pooler_output`, or else CLS or the mean patch after the final LayerNorm."""
    last = []
    with backbone.blocks[-1].register_forward_hook(lambda module, args, output: last.append(first_tensor(output))):
        pooled = getattr(run(pixel_values), "pooler_output", None)
    if pooled is not None:
        return pooled
    tokens = backbone.final_norm(last[0])[:, backbone.added_tokens[len(backbone.blocks) - 1] :]
    if backbone.has_cls:
        return tokens[:, 0]
    return tokens[:, : tokens.shape[1] - backbone.num_suffix].mean(1)
