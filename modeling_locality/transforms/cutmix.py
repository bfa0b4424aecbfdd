"""CutMix, Mixup and random erasing. All change a batch of `pixel_values` in place."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .crops import random_box
from .randomness import RowRandom


def cutmix_box(size: Sequence[int], share: float, centre: Sequence[int]) -> tuple[slice, slice, float]:
    """The box of area `share` around `centre`, clipped to the image, and the share that it covers after clipping."""
    spans = []
    for length, middle in zip(size, centre, strict=True):
        side = round(length * math.sqrt(share))
        spans.append(slice(max(middle - side // 2, 0), min(middle - side // 2 + side, length)))
    rows, columns = spans
    return rows, columns, (rows.stop - rows.start) * (columns.stop - columns.start) / (size[0] * size[1])


def cutmix(pixel_values: Tensor, alpha: float, rng: np.random.Generator) -> float:
    """Paste a box from the previous image into each, and return the share that it covers."""
    size = pixel_values.shape[2:]
    centre = [int(rng.integers(length)) for length in size]
    rows, columns, share = cutmix_box(size, rng.beta(alpha, alpha), centre)
    pixel_values[:, :, rows, columns] = pixel_values[:, :, rows, columns].roll(1, 0)
    return share


def mixup(pixel_values: Tensor, alpha: float, rng: np.random.Generator) -> float:
    """Blend the previous image into each, and return its share."""
    share = float(rng.beta(alpha, alpha))
    pixel_values.lerp_(pixel_values.roll(1, 0), share)
    return share


def erase(pixel_values: Tensor, probability: float, random: RowRandom) -> None:
    """Fill a random box of some images with noise."""
    for image, rng in zip(pixel_values, random.per_row(), strict=True):
        if rng.random() >= probability:
            continue
        box = random_box(rng, image.shape[1:], (0.02, 1 / 3), (0.3, 3.3))
        if box is not None:
            region = image[:, *box]
            region.copy_(torch.from_numpy(rng.standard_normal(tuple(region.shape), dtype=np.float32)))
