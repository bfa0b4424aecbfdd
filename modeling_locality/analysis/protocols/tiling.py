"""Segments a photo of any size in bounded memory, by cutting a large one into overlapping tiles."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...backbones.exported import Tiling
from ...core.devices import to_model
from ...models import LocalityImageProcessor, resize
from ...models.image_processing_locality import SCORES_AT_ONCE, resized_argmax
from ...transforms.crops import require_resizable, resize_mask
from ..features.frames import MAX_WHOLE_PATCHES

MAX_WHOLE_PIXELS = 2**20 + 2**18
DEFAULT_TILE = (512, 512)
TILE_OVERLAP = 0.25
SOFTMAX_ROWS = 8


class Segmentation(NamedTuple):
    """A photo's class map and, if asked for, the winning class's probability. A tiled photo has no `logits`."""

    mask: Tensor
    confidence: Tensor | None = None
    logits: Tensor | None = None


def default_tiling(model: PreTrainedModel, processor: LocalityImageProcessor) -> Tiling:
    stride = getattr(model.base_model, "stride", 16)
    return Tiling(
        max_pixels=min(MAX_WHOLE_PIXELS, MAX_WHOLE_PATCHES * stride**2),
        size=list(getattr(processor, "tile_size", None) or DEFAULT_TILE),
        overlap=TILE_OVERLAP,
    )


def tile_starts(length: int, tile: int) -> list[int]:
    """Return evenly spaced offsets, so that the tiles cover `length` and overlap by at least a quarter."""
    gaps = math.ceil(max(length - tile, 0) / (tile * (1 - TILE_OVERLAP)))
    return [round(index * (length - tile) / max(gaps, 1)) for index in range(gaps + 1)]


def _blend_weights(length: int) -> Tensor:
    """Return weights that rise linearly from both ends of a tile to its middle."""
    ramp = torch.arange(1, length + 1)
    return torch.minimum(ramp, ramp.flip(0)) / length


def _total_weights(length: int, tile: int) -> Tensor:
    """Return the sum of all the tiles' weights at each position along one side."""
    total = torch.zeros(length)
    for start in tile_starts(length, tile):
        total[start : start + tile] += _blend_weights(tile)
    return total


def _overlap_add(logits: Tensor, overlap: Tensor | None, step: int, dim: int) -> tuple[Tensor, Tensor]:
    """Add the previous tile's `overlap` to `logits`. Return the first `step` positions, and the next overlap."""
    if overlap is not None:
        logits.narrow(dim, 0, overlap.shape[dim]).add_(overlap)
    finished, rest = logits.split([step, logits.shape[dim] - step], dim)
    return finished, rest.clone()


def top_probability(logits: Tensor) -> Tensor:
    """Return the likeliest class's probability at each place of (classes, rows, columns) logits, a few rows at once."""
    return torch.cat([rows.float().softmax(0).amax(0) for rows in logits.split(SOFTMAX_ROWS, dim=1)])


def segment_tiles(
    logits_of: Callable[[Tensor], Tensor], image: Tensor, tile: Sequence[int], with_confidence: bool = False
) -> Segmentation:
    """Return the class map from the blended logits of overlapping tiles. Only unfinished overlaps stay in memory."""
    height, width = image.shape[-2:]
    rows = min(tile[0], height)
    columns = min(tile[1], width)
    weights = torch.outer(_blend_weights(rows), _blend_weights(columns))
    mask = torch.empty(height, width, dtype=torch.int16)
    confidence = torch.empty(height, width) if with_confidence else None
    row_totals = _total_weights(height, rows)
    column_totals = _total_weights(width, columns)
    from_above: dict[int, Tensor] = {}
    for top, bottom in pairwise([*tile_starts(height, rows), height]):
        from_left = None
        for left, right in pairwise([*tile_starts(width, columns), width]):
            logits = logits_of(image[..., top : top + rows, left : left + columns])
            logits, from_left = _overlap_add(logits.mul_(weights.to(logits.device)), from_left, right - left, dim=2)
            logits, from_above[left] = _overlap_add(logits, from_above.get(left), bottom - top, dim=1)
            mask[top:bottom, left:right] = logits.max(0).indices
            if confidence is not None:
                totals = torch.outer(row_totals[top:bottom], column_totals[left:right])
                confidence[top:bottom, left:right] = top_probability(logits.div_(totals.to(logits.device)))
    return Segmentation(mask, confidence)


def enlarged_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return what `resized_argmax` does for a far larger `size`, interpolating only where two classes meet.

    Elsewhere one class leads in all the cells around a pixel, and so it leads in any blend of them.
    """
    ids = logits.max(0, keepdim=True).indices.float()
    is_edge = F.max_pool2d(ids, 3, 1, 1) != -F.max_pool2d(-ids, 3, 1, 1)
    mask = resize_mask(ids.masked_fill(is_edge, -1)[0].short().cpu(), size).to(logits.device)
    sides = torch.tensor(size, device=logits.device)
    for places in (mask < 0).nonzero().split(SCORES_AT_ONCE // len(logits)):
        points = (2 * places + 1) / sides - 1
        scores = F.grid_sample(logits[None], points.flip(1)[None, None], padding_mode="border", align_corners=False)
        mask[places[:, 0], places[:, 1]] = scores[0, :, 0].max(0).indices.short()
    return mask


def segment(
    model: PreTrainedModel,
    processor: LocalityImageProcessor,
    image: Tensor,
    tile_size: Sequence[int] | None = None,
    average_flips: bool = False,
    with_confidence: bool = False,
) -> Segmentation:
    """Segment a (3, height, width) uint8 photo. The class map and the confidence have the photo's own size.

    A photo that is too large for one forward pass is cut into tiles of the training size. `tile_size` forces tiles.
    The confidence is computed at the size that the model sees, and then resized.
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

    tiling = default_tiling(model, processor)
    logits: Tensor | None
    if tile_size is None and image.shape[-2] * image.shape[-1] <= tiling["max_pixels"]:
        logits = logits_of(image)
        is_enlarged = math.prod(size) > 4 * logits[0].numel()
        mask = (enlarged_argmax if is_enlarged else resized_argmax)(logits, size).cpu()
        confidence = top_probability(logits).cpu() if with_confidence else None
    else:
        mask, confidence, logits = segment_tiles(logits_of, image, tile_size or tiling["size"], with_confidence)
    if mask.shape != size:
        mask = resize_mask(mask, size)
    if confidence is not None:
        confidence = resize(confidence[None, None], size)[0, 0].clamp_(max=1)
    return Segmentation(mask, confidence, logits)
