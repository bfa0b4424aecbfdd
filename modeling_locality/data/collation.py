"""What the collators share: the processor's settings, and range checks on options."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models.configuration_base import as_pair


def output_size(processor: Any) -> tuple[int, int] | None:
    """The (height, width) that an image processor gives every image, or None if it varies."""
    for switch, name in (("do_center_crop", "crop_size"), ("do_resize", "size")):
        size = dict(getattr(processor, name, None) or {}) if getattr(processor, switch, False) else {}
        if size.get("height") and size.get("width"):
            return size["height"], size["width"]
    return None


def mean_and_std(processor: Any) -> tuple[Tensor, Tensor]:
    """(channels, 1, 1) tensors on the 0-255 scale, such that `pixel_values = (pixels - mean) / std`."""
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return torch.tensor(mean).view(-1, 1, 1) / factor, torch.tensor(std).view(-1, 1, 1) / factor


def normalize(images: Tensor, processor: Any) -> Tensor:
    mean, std = mean_and_std(processor)
    return images.to(torch.float32, copy=True).sub_(mean).div_(std)


def checked_size(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    if (not isinstance(size, int) and len(size) != 2) or min(as_pair(size)) < 1:
        raise UserError(f"`{name}` must be a positive number or (height, width); got {size}.")
    return as_pair(size)


def require_between(options: object, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not low <= value <= high:
            limits = f"at least {low}" if high == torch.inf else f"between {low} and {high}"
            raise UserError(f"`{name}` must be {limits}; got {value}.")


def require_range(name: str, pair: Sequence[float] | None, most: float) -> None:
    if pair is not None and (len(pair) != 2 or not 0 < pair[0] <= pair[1] <= most):
        raise UserError(f"`{name}` must be (low, high) with 0 < low <= high <= {most}; got {pair}.")
