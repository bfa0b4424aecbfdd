"""CutMix (arXiv 1905.04899), Mixup and random erasing, each applied in place to a batch of `pixel_values`.

CutMix draws a share from Beta(alpha, alpha), and pastes a box with that share of the area from another image:

    image = the other image inside the box, and this image outside it
    label = share * the other label + (1 - share) * this label

The other image is the previous one in the batch. `CutMixCollator` mixes the labels by the share that is returned here.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .crops import random_box
from .randomness import RowRandom


def cutmix(pixel_values: Tensor, alpha: float, rng: np.random.Generator) -> float:
    """Paste a random box from the previous image into each image, and return the share of the area that it covers."""
    height, width = pixel_values.shape[2:]
    centre = (int(rng.integers(height)), int(rng.integers(width)))
    rows, columns, share = cutmix_box((height, width), rng.beta(alpha, alpha), centre)
    pixel_values[:, :, rows, columns] = pixel_values[:, :, rows, columns].roll(1, 0)
    return share


def cutmix_box(size: Sequence[int], share: float, centre: Sequence[int]) -> tuple[slice, slice, float]:
    """Return the rows and columns of a box with `share` of the area, and its share once clipped to the image."""
    spans = []
    for length, middle in zip(size, centre, strict=True):
        side = round(length * math.sqrt(share))
        start = middle - side // 2
        spans.append(slice(max(start, 0), min(start + side, length)))
    rows, columns = spans
    return rows, columns, (rows.stop - rows.start) * (columns.stop - columns.start) / (size[0] * size[1])


def mixup(pixel_values: Tensor, alpha: float, rng: np.random.Generator) -> float:
    """Blend the previous image into each image, and return its share."""
    share = float(rng.beta(alpha, alpha))
    pixel_values.lerp_(pixel_values.roll(1, 0), share)
    return share


def erase(pixel_values: Tensor, probability: float, random: RowRandom) -> None:
    """Fill a random box of some images with noise."""
    for image, rng in zip(pixel_values, random.per_row(), strict=True):
        if rng.random() >= probability:
            continue
        box = random_box(rng, image.shape[1:], area=(0.02, 1 / 3), ratio=(0.3, 3.3))
        if box is not None:
            region = image[:, *box]
            region.copy_(torch.from_numpy(rng.standard_normal(tuple(region.shape), dtype=np.float32)))
