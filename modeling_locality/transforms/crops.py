"""Resizes images and masks, and takes random crops and flips."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from ..core.errors import UserError
from ..models import IGNORE
from .image_files import MAX_PIXELS
from .randomness import RowRandom

Size = tuple[int, int]
Range = Sequence[float]  # (low, high)


def require_resizable(size: Sequence[int], shorter_side: float) -> None:
    pixels = shorter_side**2 * max(size) / min(size)
    if pixels > MAX_PIXELS:
        raise UserError(
            f"At a shorter side of {shorter_side:.0f}, a {size[1]}x{size[0]} photo would have {pixels:,.0f} pixels, "
            f"and the limit is {MAX_PIXELS:,}. Cut it into parts, or give a smaller `input_size`."
        )


def resize(image: Tensor, size: Sequence[int]) -> Tensor:
    return F.resize(image, list(size), interpolation=F.InterpolationMode.BICUBIC, antialias=True)


def resize_mask(mask: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (..., height, width) class ids. Plain `nearest` would shift them half a pixel against the photo.

    When a mostly unlabelled mask shrinks, a pixel is unlabelled only if all that it covers is, so no click is lost.
    """
    batch = mask.reshape(-1, 1, *mask.shape[-2:]).float()
    resized = torch.nn.functional.interpolate(batch, tuple(size), mode="nearest-exact")
    if resized.numel() < batch.numel() and resized.min() == IGNORE:
        is_unlabelled = resized == IGNORE
        is_sparse = is_unlabelled.float().mean((2, 3), keepdim=True) > 0.5
        grown = torch.nn.functional.adaptive_max_pool2d(batch, tuple(size))
        resized = torch.where(is_unlabelled & is_sparse, grown, resized)
    return resized.reshape(*mask.shape[:-2], *size).to(mask.dtype)


def _crop_to_fit(image: Tensor, size: Size, position: float) -> Tensor:
    """Resize the largest crop with the shape of `size` to that size. `position`, from 0 to 1, says where it lies."""
    height, width = image.shape[1:]
    if (height, width) == size:
        return image
    scale = min(height / size[0], width / size[1])
    rows = max(1, round(size[0] * scale))
    columns = max(1, round(size[1] * scale))
    top = round((height - rows) * position)
    left = round((width - columns) * position)
    return resize(image[:, top : top + rows, left : left + columns], size)


def shifted_crops(images: Sequence[Tensor], size: Size, padding: int, flip_prob: float, random: RowRandom) -> Tensor:
    """Pad by reflection, crop back to `size` at a random offset, and flip. Return (batch, 3, height, width) uint8."""
    positions = random.uniform().tolist()
    fitted = [_crop_to_fit(image, size, position).numpy() for image, position in zip(images, positions, strict=True)]
    padded = np.pad(np.stack(fitted), ((0, 0), (0, 0), (padding, padding), (padding, padding)), mode="reflect")
    tops = random.integers(2 * padding + 1)
    lefts = random.integers(2 * padding + 1)
    crops = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(2, 3))[np.arange(len(padded)), :, tops, lefts]
    flipped = random.uniform() < flip_prob
    crops[flipped] = crops[flipped][..., ::-1]
    return torch.from_numpy(np.ascontiguousarray(crops))


def random_box(rng: np.random.Generator, size: Sequence[int], area: Range, ratio: Range) -> tuple[slice, slice] | None:
    """Draw a box with a uniform share of the area and a log-uniform aspect ratio. Return None if ten tries fail."""
    height, width = size
    for _ in range(10):
        pixels = height * width * rng.uniform(area[0], area[1])
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        rows = round(math.sqrt(pixels / aspect))
        columns = round(math.sqrt(pixels * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = rng.integers(height - rows + 1)
            left = rng.integers(width - columns + 1)
            return slice(top, top + rows), slice(left, left + columns)
    return None


def resized_crops(images: Sequence[Tensor], size: Size, scale: Range, flip_prob: float, random: RowRandom) -> Tensor:
    """Crop and flip like torchvision's `RandomResizedCrop`, but with each row's own random numbers."""
    aspect = size[1] / size[0]
    crops = []
    for image, rng in zip(images, random.per_row(), strict=True):
        box = random_box(rng, image.shape[1:], scale, (aspect * 3 / 4, aspect * 4 / 3))
        crop = _crop_to_fit(image, size, 0.5) if box is None else resize(image[:, *box], size)
        crops.append(crop.flip(-1) if rng.random() < flip_prob else crop)
    return torch.stack(crops).contiguous()
