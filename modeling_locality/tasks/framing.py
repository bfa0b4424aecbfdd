"""Frames of one size, for the tasks that look at an image as a whole."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from ..core.errors import UserError
from ..core.options import checked_size
from ..models import LocalityImageProcessor, as_pair
from ..transforms.processors import at_size, color_settings, cropping_processor, output_size, with_fixed_size

logger = logging.getLogger(__name__)


@dataclass(kw_only=True, frozen=True)
class CropFraming:
    """How evaluation crops an image.

    Attributes:
        eval_crop_ratio: The share of the shorter side to keep. By default all of it, or what `model`'s processor keeps.
    """

    eval_crop_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.eval_crop_ratio is not None and not 0 < self.eval_crop_ratio <= 1:
            raise UserError(f"`eval_crop_ratio` must be above 0 and at most 1; got {self.eval_crop_ratio}.")


def framing_processor(
    framing: CropFraming,
    crop_size: int | Sequence[int] | None,
    config: PreTrainedConfig,
    inherited: LocalityImageProcessor | None,
) -> LocalityImageProcessor:
    """Return the image processor for evaluation.

    For a new model it crops to `image_size`. A pretrained model keeps its own resizing and cropping, at `crop_size`.
    """
    ratio = framing.eval_crop_ratio
    if inherited is None:
        return cropping_processor(config.image_size, ratio or 1.0)
    inherited = with_fixed_size(inherited, config.image_size)
    size = checked_size("crop_size", crop_size or output_size(inherited) or config.image_size)
    if ratio is None and inherited.tile_size is None:
        return at_size(inherited, size)
    return cropping_processor(size, ratio or 1.0, **color_settings(inherited))


def whole_photo_size(sizes: Counter[tuple[int, int]], num_patches: float, patch_size: int) -> tuple[int, int]:
    """Return a (height, width) of about `num_patches`, in the shape of a typical one of these (width, height) sizes."""
    aspect = statistics.median_low(width / height for width, height in sizes.elements())
    rows = min(max(round(math.sqrt(num_patches / aspect)), 1), round(num_patches))
    height, width = rows * patch_size, max(round(num_patches / rows), 1) * patch_size
    logger.info(f"The model sees each whole photo at {width}x{height}. `--crop_size` sets another size.")
    return height, width


def require_whole_patch(crop_size: int | Sequence[int], config: PreTrainedConfig) -> None:
    if min(as_pair(crop_size)) < config.patch_size:
        raise UserError(f"A crop size of {crop_size} is smaller than the model's patch ({config.patch_size}).")


def require_patches(pixel_values: Tensor, config: PreTrainedConfig) -> None:
    """Refuse a batch that one of our models cannot run on."""
    shape = tuple(pixel_values.shape[1:])
    if len(shape) != 3 or shape[0] != config.num_channels or min(shape[1:]) < config.patch_size:
        raise UserError(
            f"The model needs ({config.num_channels}, height, width) with sides of at least {config.patch_size}; "
            f"got {shape}."
        )
