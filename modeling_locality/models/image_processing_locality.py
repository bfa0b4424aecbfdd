"""Preprocessing, saved with the weights."""

from .requirements import MIN_TRANSFORMERS  # noqa: F401 (first, to check the version)

# isort: split
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.modeling_outputs import SemanticSegmenterOutput

from .image_modes import rgb_tensor

_VALUES_AT_ONCE = 2**25


def _resized(logits: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(logits[None].float(), [int(side) for side in size], mode="bilinear", align_corners=False)[0]


def resized_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The class map of (classes, rows, columns) logits resized bilinearly to `size`, a few classes at a time."""
    height, width = (int(side) for side in size)
    best = logits.new_full((height, width), -torch.inf, dtype=torch.float32)
    ids = logits.new_zeros((height, width), dtype=torch.long)
    step = max(1, _VALUES_AT_ONCE // (height * width))
    for start in range(0, len(logits), step):
        scores, indices = _resized(logits[start : start + step], size).max(0)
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
        self,
        outputs: SemanticSegmenterOutput,
        target_sizes: Sequence[Sequence[int]] | None = None,
        return_segmentation_scores: bool = False,
    ) -> list[Tensor] | list[BatchFeature]:
        """Return one (height, width) map of class ids per image.

        Args:
            outputs: A segmenter's outputs.
            target_sizes: Each image's (height, width). By default the logits' size.
            return_segmentation_scores: Return records instead, with the map as `segmentation` and the resized
                (classes, height, width) logits as `segmentation_scores`.
        """
        logits = outputs.logits.detach()
        if target_sizes is None:
            target_sizes = [logits.shape[2:]] * len(logits)
        if len(target_sizes) != len(logits):
            raise ValueError(f"Got {len(target_sizes)} target sizes for {len(logits)} images.")
        pairs = zip(logits, target_sizes, strict=True)
        if not return_segmentation_scores:
            return [resized_argmax(scores, size) for scores, size in pairs]
        # Imported here, since older releases of transformers lack it and can do all the rest.
        from transformers.image_processing_outputs import SemanticSegmentationPostProcessorOutput as Output

        resized = (_resized(scores, size) for scores, size in pairs)
        return [Output({"segmentation": scores.argmax(0), "segmentation_scores": scores}) for scores in resized]
