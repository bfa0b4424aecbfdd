"""AutoAugment, RandAugment and ColorJitter on a batch.

Each image draws its own operations. Images that drew the same one go through torchvision's kernel together.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from .compat import Step, apply_named_operation, auto_augment_policies, magnitude_of, rand_augment_operations
from .randomness import RowRandom

POLICIES = ("cifar10", "imagenet", "rand", "jitter")
_RAND_OPERATIONS, _RAND_LEVEL = 2, 9
_JITTER = {"Brightness": 0.4, "Contrast": 0.4, "Color": 0.4}
_JITTER_STEPS = 4  # on each side of zero: with steps, images can share a call

Operation = tuple[str, float]  # torchvision's name for it, and its signed magnitude
Stage = list[Operation | None]  # one per image


@cache
def _operation(policy: str, name: str, level: int | None, negative: bool, size: tuple[int, int]) -> Operation:
    magnitude, is_signed = magnitude_of(policy, name, level, size)
    return name, -magnitude if is_signed and negative else magnitude


def draw_jitter(random: RowRandom, strengths: Mapping[str, float]) -> list[Stage]:
    """Each of these operations once, in a random order, at a random magnitude within its strength."""
    names = list(strengths)
    orders = np.argsort([random.uniform() for _ in names], axis=0)
    return [
        [
            (names[which], strengths[names[which]] * (step / _JITTER_STEPS - 1))
            for which, step in zip(order, random.integers(2 * _JITTER_STEPS + 1).tolist(), strict=True)
        ]
        for order in orders
    ]


def draw_operations(policy: str, random: RowRandom, size: tuple[int, int]) -> list[Stage]:
    """What to do to each image, stage by stage, with the same odds as torchvision's transform."""
    if policy == "jitter":
        return draw_jitter(random, _JITTER)
    steps: list[list[Step]]
    if policy == "rand":
        names = rand_augment_operations()
        steps = [
            [(names[which], 1.0, _RAND_LEVEL) for which in random.integers(len(names))] for _ in range(_RAND_OPERATIONS)
        ]
    else:
        policies = auto_augment_policies(policy)
        chosen = [policies[which] for which in random.integers(len(policies))]
        steps = [list(stage) for stage in zip(*chosen, strict=True)]
    return [
        [
            _operation(policy, name, level, negative, size) if chance < probability else None
            for (name, probability, level), chance, negative in zip(
                stage, random.uniform().tolist(), (random.uniform() < 0.5).tolist(), strict=True
            )
        ]
        for stage in steps
    ]


def _apply(images: Tensor, name: str, magnitude: float) -> Tensor:
    if name == "Hue":
        return F.adjust_hue(images, magnitude)
    if name == "Blur":
        reach = min(round(3 * magnitude), min(images.shape[-2:]) - 1)
        return F.gaussian_blur(images, [2 * reach + 1] * 2, [magnitude] * 2) if reach else images
    return apply_named_operation(images, name, magnitude)


def apply_operations(images: Tensor, stages: list[Stage]) -> None:
    """Change (batch, 3, height, width) uint8 images in place."""
    for stage in stages:
        groups: dict[Operation, list[int]] = defaultdict(list)
        for index, operation in enumerate(stage):
            if operation is not None and operation[0] != "Identity":
                groups[operation].append(index)
        for (name, magnitude), indices in groups.items():
            members = torch.tensor(indices)
            images.index_copy_(0, members, _apply(images.index_select(0, members), name, magnitude))
