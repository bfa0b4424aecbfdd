"""An image processor's mean and std, for pixels that do not pass through it."""

import numpy as np
import torch
from torch import Tensor

from ..models import LocalityImageProcessor


def mean_and_std(processor: LocalityImageProcessor) -> tuple[Tensor, Tensor]:
    """(channels, 1, 1) tensors on the 0-255 scale, such that `pixel_values = (pixels - mean) / std`."""
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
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
