"""Wraps the private names of torchvision that we use. `tests/test_compat.py` fails when one of them changes.

Its AutoAugment and RandAugment draw one set of operations for a whole batch, from the global generator. To draw for
each image we need their tables, which have no public form.
"""

from functools import cache

from torch import Tensor
from torchvision.transforms import v2

Step = tuple[str, float, int | None]  # an operation's name, its probability and its level

_RAND = v2.RandAugment()


@cache
def _transform(policy: str) -> v2.AutoAugment | v2.RandAugment:
    return _RAND if policy == "rand" else v2.AutoAugment(v2.AutoAugmentPolicy(policy))


def auto_augment_policies(policy: str) -> list[tuple[Step, Step]]:
    return _transform(policy)._policies


def rand_augment_operations() -> list[str]:
    return list(_RAND._AUGMENTATION_SPACE)


def magnitude_of(policy: str, name: str, level: int | None, size: tuple[int, int]) -> tuple[float, bool]:
    """Return an operation's magnitude at a level, and whether it may be negated."""
    levels_of, is_signed = _transform(policy)._AUGMENTATION_SPACE[name]
    levels = levels_of(31 if policy == "rand" else 10, *size)
    return 0.0 if levels is None else float(levels[level]), is_signed


def apply_named_operation(images: Tensor, name: str, magnitude: float) -> Tensor:
    return _RAND._apply_image_or_video_transform(images, name, magnitude, _RAND.interpolation, _RAND._fill)
