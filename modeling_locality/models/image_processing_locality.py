"""Preprocessing, saved with the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .image_modes import rgb_tensor

_VALUES_AT_ONCE = 2**25


def resized_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The class map of (classes, rows, columns) logits resized bilinearly to `size`, a few classes at a time."""
    height, width = (int(side) for side in size)
    best = logits.new_full((height, width), -torch.inf, dtype=torch.float32)
    ids = logits.new_zeros((height, width), dtype=torch.long)
    step = max(1, _VALUES_AT_ONCE // (height * width))
    for start in range(0, len(logits), step):
        part = logits[None, start : start + step].float()
        scores, indices = F.interpolate(part, (height, width), mode="bilinear", align_corners=False)[0].max(0)
        torch.where(scores > best, indices.add_(start), ids, out=ids)
        torch.maximum(scores, best, out=best)
    return ids


class LocalityImageProcessor(TorchvisionBackend):
    """Resizes, centre-crops and normalises, with the arguments of transformers' own image processors.

    Grey, palette, CMYK, transparent and 16-bit images load as they look. A trained segmenter's processor also records
    `tile_size`, the window that very large photos are cut into, and `mask_options`, how its masks were read.
    """

    _auto_class = "AutoImageProcessor"

    do_convert_rgb = True
    do_resize = True
    size = {"height": 224, "width": 224}
    resample = Image.Resampling.BICUBIC
    do_center_crop = False
    do_rescale = True
    do_normalize = True
    image_mean = IMAGENET_DEFAULT_MEAN
    image_std = IMAGENET_DEFAULT_STD
    tile_size: list[int] | None = None
    mask_options: dict[str, Any] | None = None

    def process_image(self, image: Any, do_convert_rgb: bool | None = None, **kwargs: Any) -> Tensor:
        if do_convert_rgb and isinstance(image, Image.Image):
            image, kwargs["input_data_format"] = rgb_tensor(image), "channels_first"
        return super().process_image(image, do_convert_rgb=do_convert_rgb, **kwargs)

    def post_process_semantic_segmentation(
        self, outputs: Any, target_sizes: Sequence[Sequence[int]] | None = None
    ) -> list[Tensor]:
        """One (height, width) map of class ids per image, at `target_sizes` or else at the logits' size."""
        logits = outputs.logits.detach()
        if target_sizes is None:
            return list(logits.argmax(1))
        if len(target_sizes) != len(logits):
            raise ValueError(f"Got {len(target_sizes)} target sizes for {len(logits)} images.")
        return [resized_argmax(scores, size) for scores, size in zip(logits, target_sizes, strict=True)]
