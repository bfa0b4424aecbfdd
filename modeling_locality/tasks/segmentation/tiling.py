"""From a photo of any size to its mask, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.devices import to_model
from ...core.errors import UserError
from ...features.whole_photos import MAX_WHOLE_PATCHES
from ...models import LocalityImageProcessor
from ...models.image_files import MAX_PIXELS
from ...models.image_processing_locality import resized_argmax
from ...transforms.crops import resize_mask

MAX_WHOLE_PIXELS = 2**20 + 2**18
DEFAULT_TILE = (512, 512)
TILE_OVERLAP = 0.25


def tile_starts(length: int, tile: int) -> list[int]:
    """Evenly spaced starts, so that the tiles cover `length` and neighbours overlap by at least a quarter."""
    gaps = math.ceil(max(length - tile, 0) / (tile * (1 - TILE_OVERLAP)))
    return [round(index * (length - tile) / gaps) for index in range(gaps + 1)] if gaps else [0]


def _tent(length: int) -> Tensor:
    ramp = torch.arange(1, length + 1)
    return torch.minimum(ramp, ramp.flip(0)) / length


def _overlap_add(piece: Tensor, carry: Tensor | None, finished: int, dim: int) -> tuple[Tensor, Tensor]:
    """Add what earlier tiles left over, and split into the part that no later tile touches and the new leftover."""
    if carry is not None:
        piece.narrow(dim, 0, carry.shape[dim]).add_(carry)
    done, rest = piece.split([finished, piece.shape[dim] - finished], dim)
    return done, rest.clone()


def tiled_argmax(logits_of: Callable[[Tensor], Tensor], image: Tensor, tile: Sequence[int]) -> Tensor:
    """The class map of overlapping tiles' logits, each weighted by a tent that falls towards its border.

    Only the logits of overlaps that a later tile still adds to are kept.
    """
    height, width = image.shape[-2:]
    rows, columns = min(tile[0], height), min(tile[1], width)
    tops, lefts = tile_starts(height, rows), tile_starts(width, columns)
    weight = torch.outer(_tent(rows), _tent(columns))

    def band(top: int) -> Iterator[tuple[slice, Tensor]]:
        carry = None
        for left, stop in zip(lefts, [*lefts[1:], width], strict=True):
            logits = logits_of(image[..., top : top + rows, left : left + columns])
            done, carry = _overlap_add(logits.mul_(weight.to(logits.device)), carry, stop - left, dim=2)
            yield slice(left, stop), done

    mask = torch.empty(height, width, dtype=torch.int16)
    from_above: list[Tensor | None] = [None] * len(lefts)
    for top, bottom in zip(tops, [*tops[1:], height], strict=True):
        for index, (span, strip) in enumerate(band(top)):
            done, from_above[index] = _overlap_add(strip, from_above[index], bottom - top, dim=1)
            mask[top:bottom, span] = done.max(0).indices
    return mask


def require_resizable(size: Sequence[int], shorter_side: float) -> None:
    pixels = shorter_side**2 * max(size) / min(size)
    if pixels > MAX_PIXELS:
        raise UserError(
            f"At a shorter side of {shorter_side:.0f}, a {size[1]}x{size[0]} photo would have {pixels:,.0f} pixels, "
            f"and the limit is {MAX_PIXELS:,}. Cut it into parts, or give a smaller `input_size`."
        )


def segment(
    model: PreTrainedModel,
    processor: LocalityImageProcessor,
    image: Tensor,
    tile_size: Sequence[int] | None = None,
    average_flips: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The class map at the size of a (3, height, width) uint8 photo, and its logits if it was seen whole.

    A photo too large to see whole is cut into tiles of the size that the model trained on. `tile_size` forces tiles.
    """
    size = tuple(image.shape[-2:])
    if processor.do_resize:
        require_resizable(size, dict(processor.size).get("shortest_edge") or 0)
        image = processor.resize(image, processor.size, processor.resample)

    def logits_of(pixels: Tensor) -> Tensor:
        pixel_values = processor(pixels, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        pixel_values = to_model(pixel_values, model)
        logits = model(pixel_values=pixel_values).logits[0].float()
        if average_flips:
            logits = (logits + model(pixel_values=pixel_values.flip(-1)).logits[0].flip(-1)) / 2
        return logits

    area = image.shape[-2] * image.shape[-1]
    stride = getattr(model.base_model, "stride", 16)
    if tile_size is None and area <= min(MAX_WHOLE_PIXELS, MAX_WHOLE_PATCHES * stride**2):
        logits = logits_of(image)
        return resized_argmax(logits, size).cpu(), logits
    mask = tiled_argmax(logits_of, image, tile_size or getattr(processor, "tile_size", None) or DEFAULT_TILE)
    if mask.shape != size:
        mask = resize_mask(mask, size)
    return mask, None
