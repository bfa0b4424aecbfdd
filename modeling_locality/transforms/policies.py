"""Applies AutoAugment, RandAugment or ColorJitter to a batch.

Each image draws its own operations. Images that drew the same one go through torchvision's kernel together.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from .compat import Step, apply_named_operation, auto_augment_policies, magnitude_of, rand_augment_operations
from .randomness import RowRandom

Policy = Literal["cifar10", "imagenet", "rand", "jitter"]
_RAND_OPERATIONS = 2
_RAND_LEVEL = 9
_JITTER = {"Brightness": 0.4, "Contrast": 0.4, "Color": 0.4}
_JITTER_STEPS = 4  # magnitudes on each side of zero; they are discrete so that images can share a kernel call

Operation = tuple[str, float]  # torchvision's name for it, and its signed magnitude
Stage = list[Operation | None]  # one operation for each image of the batch


@cache
def _operation(policy: str, name: str, level: int | None, negative: bool, size: tuple[int, int]) -> Operation:
    magnitude, is_signed = magnitude_of(policy, name, level, size)
    return name, -magnitude if is_signed and negative else magnitude


def draw_jitter(random: RowRandom, strengths: Mapping[str, float]) -> list[Stage]:
    """Draw each of these operations once per image, in a random order and at a magnitude within its strength."""
    names = list(strengths)
    stages = []
    for indices in np.argsort([random.uniform() for _ in names], axis=0):
        stage: Stage = []
        for index, step in zip(indices, random.integers(2 * _JITTER_STEPS + 1).tolist(), strict=True):
            stage.append((names[index], strengths[names[index]] * (step / _JITTER_STEPS - 1)))
        stages.append(stage)
    return stages


def draw_operations(policy: str, random: RowRandom, size: tuple[int, int]) -> list[Stage]:
    """Draw the operations for each image, with the same probabilities as torchvision's transform."""
    if policy == "jitter":
        return draw_jitter(random, _JITTER)
    steps_by_stage: list[Sequence[Step]] = []
    if policy == "rand":
        names = rand_augment_operations()
        for _ in range(_RAND_OPERATIONS):
            steps_by_stage.append([(names[index], 1.0, _RAND_LEVEL) for index in random.integers(len(names))])
    else:
        pairs = auto_augment_policies(policy)
        steps_by_stage += zip(*[pairs[index] for index in random.integers(len(pairs))], strict=True)
    stages = []
    for steps in steps_by_stage:
        chances = random.uniform().tolist()
        negatives = (random.uniform() < 0.5).tolist()
        stage: Stage = []
        for (name, probability, level), chance, negative in zip(steps, chances, negatives, strict=True):
            stage.append(_operation(policy, name, level, negative, size) if chance < probability else None)
        stages.append(stage)
    return stages


def _apply(images: Tensor, name: str, magnitude: float) -> Tensor:
    if name == "Hue":
        return F.adjust_hue(images, magnitude)
    if name == "Blur":
        radius = min(round(3 * magnitude), min(images.shape[-2:]) - 1)
        return F.gaussian_blur(images, [2 * radius + 1] * 2, [magnitude] * 2) if radius else images
    return apply_named_operation(images, name, magnitude)


def apply_operations(images: Tensor, stages: list[Stage]) -> None:
    """Apply the drawn operations in place to (batch, 3, height, width) uint8 images."""
    for stage in stages:
        groups: dict[Operation, list[int]] = defaultdict(list)
        for index, operation in enumerate(stage):
            if operation is not None and operation[0] != "Identity":
                groups[operation].append(index)
        for (name, magnitude), indices in groups.items():
            members = torch.tensor(indices)
            images.index_copy_(0, members, _apply(images.index_select(0, members), name, magnitude))
