"""AutoAugment, RandAugment and ColorJitter on a batch.

Each image draws its own operations. Images that drew the same one go through torchvision's kernel together.
"""

from collections import defaultdict
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from .randomness import RowRandom

POLICIES = ("cifar10", "imagenet", "rand", "jitter")
_JITTER_OPERATIONS = ("Brightness", "Contrast", "Color")
_JITTER_LEVELS = np.linspace(-0.4, 0.4, 9).round(1).tolist()  # steps, so that images can share a call

Operation = tuple[str, float]  # torchvision's name for it, and its signed magnitude
Stage = list[Operation | None]  # one per image


@cache
def _transform(policy: str) -> v2.AutoAugment | v2.RandAugment:
    return v2.AutoAugment(v2.AutoAugmentPolicy(policy)) if policy in ("cifar10", "imagenet") else v2.RandAugment()


@cache
def _operation(policy: str, name: str, level: int | None, negative: bool, size: tuple[int, int]) -> Operation:
    levels_of, is_signed = _transform(policy)._AUGMENTATION_SPACE[name]
    levels = levels_of(31 if policy == "rand" else 10, *size)
    magnitude = 0.0 if levels is None else float(levels[level])
    return name, -magnitude if is_signed and negative else magnitude


def draw_operations(policy: str, random: RowRandom, size: tuple[int, int]) -> list[Stage]:
    """What to do to each image, stage by stage, with the same odds as torchvision's transform."""
    if policy == "jitter":
        orders = np.argsort([random.uniform() for _ in _JITTER_OPERATIONS], axis=0)
        return [
            [
                (_JITTER_OPERATIONS[which], _JITTER_LEVELS[level])
                for which, level in zip(order, random.integers(len(_JITTER_LEVELS)), strict=True)
            ]
            for order in orders
        ]
    transform = _transform(policy)
    if policy == "rand":
        names = list(transform._AUGMENTATION_SPACE)
        steps = [
            [(names[which], 1.0, transform.magnitude) for which in random.integers(len(names))]
            for _ in range(transform.num_ops)
        ]
    else:
        chosen = [transform._policies[which] for which in random.integers(len(transform._policies))]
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


def apply_operations(images: Tensor, stages: list[Stage]) -> None:
    """Change (batch, 3, height, width) uint8 images in place."""
    transform = _transform("rand")
    for stage in stages:
        groups: dict[Operation, list[int]] = defaultdict(list)
        for index, operation in enumerate(stage):
            if operation is not None and operation[0] != "Identity":
                groups[operation].append(index)
        for (name, magnitude), indices in groups.items():
            members = torch.tensor(indices)
            changed = transform._apply_image_or_video_transform(
                images.index_select(0, members), name, magnitude, transform.interpolation, transform._fill
            )
            images.index_copy_(0, members, changed)
