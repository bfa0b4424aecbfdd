"""Builds a `LocalityImageProcessor`, also from another model's preprocessing, and applies its normalisation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, BaseImageProcessor

from ..core.errors import UserError
from ..core.files import PROCESSOR_FILE
from ..core.options import checked_size
from ..models import LocalityImageProcessor
from ..models.image_processing_locality import SIZE_FIELDS, at_size, crop_settings, output_size

_COLOR_FIELDS = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


def cropping_processor(size: int | Sequence[int], crop_ratio: float = 1.0, **settings: Any) -> LocalityImageProcessor:
    """Return a processor that resizes the shorter side to `size / crop_ratio`, and then crops the centre to `size`."""
    return LocalityImageProcessor(**crop_settings(size, crop_ratio), **settings)


def color_settings(processor: LocalityImageProcessor | None) -> dict[str, Any]:
    return {} if processor is None else {name: getattr(processor, name) for name in _COLOR_FIELDS}


def scaling_processor(
    input_size: int | Sequence[int] | None, inherited: LocalityImageProcessor | None, **settings: Any
) -> LocalityImageProcessor:
    """Return a processor that never crops. `input_size` is a shorter side, a (height, width), or None to not resize."""
    if input_size is None:
        return LocalityImageProcessor(do_resize=False, **color_settings(inherited), **settings)
    height, width = checked_size("input_size", input_size)
    size = {"shortest_edge": height} if isinstance(input_size, int) else {"height": height, "width": width}
    return LocalityImageProcessor(size=size, **color_settings(inherited), **settings)


def from_timm_config(cfg: Mapping[str, Any], size: Sequence[int] | None = None) -> LocalityImageProcessor:
    size = size or cfg.get("input_size", (3, 224, 224))[1:]
    resample = Image.Resampling[cfg.get("interpolation", "bicubic").upper()]
    colors = {f"image_{name}": cfg[name] for name in ("mean", "std") if name in cfg}
    processor = cropping_processor(size, cfg.get("crop_pct") or 0.875, resample=resample, rounds_crop=True, **colors)
    side = dict(processor.size).get("shortest_edge")
    if cfg.get("crop_mode") == "squash" and side:
        return LocalityImageProcessor(**(processor.to_dict() | {"size": {"height": side, "width": side}}))
    return processor


def read_processor(location: str) -> BaseImageProcessor | None:
    """Return the image processor that is saved with a model, or None if there is none. Remote code never runs."""
    if not location:
        return None
    try:
        return AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if Path(location, PROCESSOR_FILE).exists():
            raise UserError(f"Cannot load the image processor of {location}: {error}") from error
        return None


def from_transformers_processor(processor: BaseImageProcessor) -> LocalityImageProcessor:
    processor = getattr(processor, "image_processor", processor)  # CLIP's also has a tokenizer
    if type(processor).__name__ == LocalityImageProcessor.__name__:
        return processor
    if hasattr(processor, "data_config"):
        return from_timm_config(processor.data_config)
    settings = processor.to_dict()
    names = [name for name in SIZE_FIELDS + _COLOR_FIELDS if settings.get(name) is not None]
    return LocalityImageProcessor(**{name: settings[name] for name in names})


def with_fixed_size(processor: LocalityImageProcessor, fallback: int | Sequence[int]) -> LocalityImageProcessor:
    """Return a processor with one output size, as batches need. A segmenter's has none, and gets its training size."""
    return processor if output_size(processor) else at_size(processor, processor.tile_size or fallback)


def seen_share(processor: LocalityImageProcessor, size: Sequence[int]) -> tuple[float, float]:
    """Return the share of a photo's height and of its width, around the centre, that the processor keeps."""
    if not processor.do_center_crop:
        return 1.0, 1.0
    resized = dict(processor.size) if processor.do_resize else {}
    scale = (resized.get("shortest_edge") or min(size)) / min(size)
    height = resized.get("height") or size[0] * scale
    width = resized.get("width") or size[1] * scale
    return processor.crop_size["height"] / height, processor.crop_size["width"] / width


def mean_and_std(processor: LocalityImageProcessor) -> tuple[Tensor, Tensor]:
    """Return (channels, 1, 1) tensors on the 0-255 scale, such that `pixel_values = (pixels - mean) / std`."""
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    mean = processor.image_mean if processor.do_normalize else 0.0
    std = processor.image_std if processor.do_normalize else 1.0
    return torch.tensor(mean).view(-1, 1, 1) / factor, torch.tensor(std).view(-1, 1, 1) / factor


def normalize(images: Tensor, processor: LocalityImageProcessor) -> Tensor:
    mean, std = mean_and_std(processor)
    return images.to(torch.float32, copy=True).sub_(mean).div_(std)


def as_photo(pixel_values: Tensor, processor: LocalityImageProcessor | None) -> np.ndarray:
    """Undo the normalisation of one image, giving (height, width, 3) uint8. With no processor, stretch its range."""
    image = pixel_values.detach().float().cpu()
    if processor is None or len(image) != 3:
        image = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12) * 255
    else:
        mean, std = mean_and_std(processor)
        image = image * std + mean
    return image[torch.arange(3) % len(image)].round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
