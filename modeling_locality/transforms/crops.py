"""Random crops and flips for classification."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from .randomness import RowRandom

Size = tuple[int, int]


def resize(image: Tensor, size: Sequence[int]) -> Tensor:
    return F.resize(image, list(size), interpolation=F.InterpolationMode.BICUBIC, antialias=True)


def resize_mask(mask: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (..., height, width) class ids. Plain `nearest` would shift them half a pixel against the photo."""
    resized = torch.nn.functional.interpolate(
        mask.reshape(-1, 1, *mask.shape[-2:]).float(), tuple(size), mode="nearest-exact"
    )
    return resized.reshape(*mask.shape[:-2], *size).to(mask.dtype)


def _cover(image: Tensor, size: Size, position: float) -> Tensor:
    """Scale until `size` is covered, and cut the excess at `position` (0 to 1) along the longer side."""
    height, width = image.shape[1:]
    if (height, width) == size:
        return image
    scale = min(height / size[0], width / size[1])
    rows, columns = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    top, left = round((height - rows) * position), round((width - columns) * position)
    return resize(image[:, top : top + rows, left : left + columns], size)


def shifted_crops(images: Sequence[Tensor], size: Size, padding: int, flip_prob: float, random: RowRandom) -> Tensor:
    """Pad by reflection, crop back to `size` and flip: (batch, 3, height, width) uint8."""
    covered = [_cover(image, size, place) for image, place in zip(images, random.uniform().tolist(), strict=True)]
    margins = ((0, 0), (0, 0), (padding, padding), (padding, padding))
    padded = np.pad(np.stack([image.numpy() for image in covered]), margins, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(2, 3))
    crops = windows[np.arange(len(padded)), :, random.integers(2 * padding + 1), random.integers(2 * padding + 1)]
    flipped = random.uniform() < flip_prob
    crops[flipped] = crops[flipped][..., ::-1]
    return torch.from_numpy(np.ascontiguousarray(crops))


def random_box(
    rng: np.random.Generator, size: Sequence[int], area: Sequence[float], ratio: Sequence[float]
) -> tuple[slice, slice] | None:
    """A box with a uniform share of the area and a log-uniform aspect ratio, or None if ten tries do not fit."""
    height, width = size
    for _ in range(10):
        pixels = height * width * rng.uniform(area[0], area[1])
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        rows, columns = round(math.sqrt(pixels / aspect)), round(math.sqrt(pixels * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
            return slice(top, top + rows), slice(left, left + columns)
    return None


def resized_crops(
    images: Sequence[Tensor], size: Size, scale: Sequence[float], flip_prob: float, random: RowRandom
) -> Tensor:
    """Inception's random resized crop, and a flip. torchvision's own draws from the global generator."""
    aspect = size[1] / size[0]
    crops = []
    for image, rng in zip(images, random.per_row(), strict=True):
        box = random_box(rng, image.shape[1:], scale, (aspect * 3 / 4, aspect * 4 / 3))
        crop = _cover(image, size, 0.5) if box is None else resize(image[:, *box], size)
        crops.append(crop.flip(-1) if rng.random() < flip_prob else crop)
    return torch.stack(crops).contiguous()
