"""`attn_implementation="gaussian_flash"`: the kernels of `gaussian_kernels.py` as torch operators.

Importing the package registers the name with transformers. Triton is imported when a kernel first runs.
"""

import math
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..models import Gaussian
from ..models.gaussian_attention import GAUSSIAN_FLASH

TILE_SHAPES = ((4, 16), (8, 8))  # (rows, columns) of patches; a wider tile needs fewer exponentials
MAX_WIDTH = 128
INTERPRETED_CAPABILITY = (9, 0)  # the GPU whose settings Triton's interpreter runs
_RECORD_SHAPE = (7, 64)  # what the backward pass notes for each tile of queries
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def gaussian_flash(
    module: nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    gaussian: Gaussian | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Return the (batch, tokens, heads, width) output, as transformers' attention functions do."""
    if attention_mask is not None:
        raise ValueError("`gaussian_flash` takes no other bias or mask, such as Swin's. Use `sdpa`.")
    if gaussian is None:  # A block without the bias gets torch's own FlashAttention.
        return AttentionInterface()["sdpa"](module, query, key, value, None, scaling=scaling, dropout=dropout, **kwargs)
    if dropout:
        raise ValueError("`gaussian_flash` has no attention dropout. Set that to 0, or use `sdpa`.")
    if scaling <= 0:
        raise ValueError(f"`gaussian_flash` needs a `scale` above 0; got {scaling}.")
    if query.dtype not in _DTYPES or not query.dtype == key.dtype == value.dtype:
        raise ValueError(f"`gaussian_flash` needs float16, bfloat16 or float32 throughout; got {query.dtype}.")
    if not query.shape[3] == value.shape[3] <= MAX_WIDTH:
        raise ValueError(f"`gaussian_flash` needs queries and values of one width, at most {MAX_WIDTH}.")
    # The last patch is the farthest from the first row and column, so its offsets are those at which the bias stops.
    limits = torch.stack([gaussian.row_offsets[0, -1], gaussian.column_offsets[0, -1]]).float()
    parameters = [part.float() for part in gaussian[:3]]
    grid = (len(gaussian.row_offsets), len(gaussian.column_offsets))
    return _attend(query, key, value, *parameters, limits, *grid, scaling)[0], None


def tile_shape(tokens: int, columns: int) -> tuple[int, int]:
    """Return the shape that covers the tokens with the fewest tiles."""
    return min(TILE_SHAPES, key=lambda shape: _count_tiles(tokens, columns, shape))


def _count_tiles(tokens: int, columns: int, shape: tuple[int, int]) -> int:
    return math.ceil(tokens / (columns * shape[0])) * math.ceil(columns / shape[1])


def kernel_settings(
    name: str, width: int, dtype: torch.dtype, tile: tuple[int, int], capability: int
) -> tuple[dict[str, int], dict[str, int]]:
    """Return a kernel's constants, and the options to compile it with, for a GPU such as sm_80."""
    padded = max(16, 2 ** math.ceil(math.log2(width)))
    # The backward pass holds more per score. Only sm_90 multiplies from shared memory, which leaves it more registers.
    step = tile[0] if name == "forward" else tile[0] // 2
    if capability != 90 or padded > 64 or dtype == torch.float32:
        step //= 2
    constants = {"WIDTH": width, "PADDED": padded, "ROWS": tile[0], "COLUMNS": tile[1], "STEP": step, "HAS_BIAS": True}
    return constants, {"num_warps": 4, "num_stages": 1 if dtype == torch.float32 else 2, "maxnreg": 255}


def _launch(name: str, tensors: list[Tensor], output: Tensor, rows: int, columns: int, scale: float) -> None:
    """Run a kernel with one program for each tile of each head. `tensors` start with the queries, keys and values."""
    query = tensors[0]
    if find_spec("triton") is None:
        raise ValueError("`gaussian_flash` needs Triton, which comes with torch's CUDA builds for Linux. Use `sdpa`.")
    import triton

    if not query.is_cuda and not triton.knobs.runtime.interpret:
        raise ValueError(f"`gaussian_flash` needs a CUDA GPU, but the model is on the {query.device}. Use `sdpa`.")
    if triton.knobs.runtime.interpret and query.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bfloat16 wrongly. Use float16 or float32 with it.")
    from . import gaussian_kernels

    batch, heads, tokens, width = query.shape
    tile = tile_shape(tokens, columns)
    major, minor = torch.cuda.get_device_capability(query.device) if query.is_cuda else INTERPRETED_CAPABILITY
    constants, options = kernel_settings(name, width, query.dtype, tile, 10 * major + minor)
    inputs = [each if each.stride(3) == 1 else each.contiguous() for each in tensors[:3]]
    strides = [each.stride()[:3] for each in (*inputs, output.transpose(1, 2))]
    others = [each.contiguous() for each in tensors[3:]]
    kernel = getattr(gaussian_kernels, name)[(batch * heads * _count_tiles(tokens, columns, tile),)]
    with torch.cuda.device_of(query):
        kernel(*inputs, *others, *strides, heads, tokens, rows, columns, scale, **constants, **options)


def _empty_output(query: Tensor) -> Tensor:
    batch, heads, tokens, width = query.shape
    return query.new_empty(batch, tokens, heads, width)


def _forward_results(query: Tensor, key: Tensor, value: Tensor, strength: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_output(query), strength.new_empty(strength.shape)


def _backward_results(query: Tensor, key: Tensor, value: Tensor, strength: Tensor, *_: Any) -> list[Tensor]:
    return [_empty_output(query) for _ in range(3)] + [strength.new_empty(strength.shape) for _ in range(3)]


@torch.library.custom_op("modeling_locality::gaussian_flash", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    strength: Tensor,
    row_rate: Tensor,
    column_rate: Tensor,
    limits: Tensor,
    rows: int,
    columns: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    inputs = [query, key, value, strength, row_rate, column_rate, limits]
    output, log_sums = _forward_results(*inputs)
    _launch("forward", [*inputs, output, log_sums], output, rows, columns, scale)
    return output, log_sums


@torch.library.custom_op("modeling_locality::gaussian_flash_backward", mutates_args=())
def _gradients(saved: list[Tensor], grad_output: Tensor, rows: int, columns: int, scale: float) -> list[Tensor]:
    *inputs, output, log_sums = saved
    gradients = _backward_results(*inputs)
    grad_query, grad_key, grad_value, *grad_gaussian = gradients
    grad_output = grad_output.contiguous()
    batch, tokens, heads, _ = output.shape
    tiles = _count_tiles(tokens, columns, tile_shape(tokens, columns))
    records = log_sums.new_empty(batch, heads, tiles, *_RECORD_SHAPE)
    tensors = [*inputs, output, log_sums, grad_output, records, grad_query, *grad_gaussian]
    _launch("query_gradients", tensors, output, rows, columns, scale)
    query, key, value, *_, limits = inputs
    tensors = [query, key, value, limits, grad_output, records, grad_key, grad_value]
    _launch("key_gradients", tensors, output, rows, columns, scale)
    return gradients


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.grid_and_scale = inputs[7:]


def _backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _gradients(list(ctx.saved_tensors), grad_output, *ctx.grid_and_scale)
    return *(each.transpose(1, 2) for each in gradients[:3]), *gradients[3:], None, None, None, None


_attend.register_fake(_forward_results)
_gradients.register_fake(lambda saved, *_: _backward_results(*saved))
_attend.register_autograd(_backward, setup_context=_save)
AttentionInterface.register(GAUSSIAN_FLASH, gaussian_flash)
