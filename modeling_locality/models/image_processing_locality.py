"""Preprocessing, saved with the weights."""

import os

import numpy as np

from .image_files import read_pixels, turn
from .pipeline_images import let_processors_read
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
_MAX_ASPECT = 32
_IS_READ = "locality_bands_are_chosen"  # marks a picture, so that its bands are not chosen a second time


def _is_file(image: object) -> bool:
    return isinstance(image, str | os.PathLike) and os.path.isfile(image)  # noqa: PTH113 (it takes overlong names)


def _resized(logits: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(logits[None].float(), [int(side) for side in size], mode="bilinear", align_corners=False)[0]


def _middle(image: Tensor) -> Tensor:
    """Cut a very thin image down evenly from both ends."""
    longest = _MAX_ASPECT * min(image.shape[-2:])
    top, left = (max(side - longest, 0) // 2 for side in image.shape[-2:])
    return image[..., top : image.shape[-2] - top, left : image.shape[-1] - left]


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

    Grey, palette, CMYK, transparent and 16-bit images load as they look. `intensity` holds the `window` and the
    `bands` that a trained model's sensor images were read with. A trained segmenter's processor also records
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
    intensity: dict[str, Any] | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        let_processors_read(must_import=any((self.intensity or {}).values()))

    def _read(self, source: str | os.PathLike | Image.Image, upright: bool) -> Tensor:
        pixels, exif_orientation = read_pixels(source)
        if isinstance(source, Image.Image) and _IS_READ in source.info:
            return rgb_tensor(pixels)
        return rgb_tensor(turn(pixels, exif_orientation) if upright else pixels, **self.intensity or {})

    def read_for_pipeline(self, image: Any) -> Any:
        """Return a local file or a PIL image as the upright 8-bit picture that the model was trained on."""
        if not isinstance(image, Image.Image) and not _is_file(image):
            return image
        picture = Image.fromarray(self._read(image, upright=True).permute(1, 2, 0).numpy())
        picture.info[_IS_READ] = True
        return picture

    def fetch_images(self, images: Any) -> Any:
        return self._read(images, upright=True) if _is_file(images) else super().fetch_images(images)

    def process_image(self, image: Any, do_convert_rgb: bool | None = None, **kwargs: Any) -> Tensor:
        intensity = self.intensity or {}
        if do_convert_rgb and isinstance(image, Image.Image):
            image, kwargs["input_data_format"] = self._read(image, upright=False), "channels_first"
        elif do_convert_rgb and isinstance(image, np.ndarray) and any(intensity.values()):
            image, kwargs["input_data_format"] = rgb_tensor(image, **intensity), "channels_first"
        return super().process_image(image, do_convert_rgb=do_convert_rgb, **kwargs)

    def _preprocess(self, images: list[Tensor], *args: Any, **kwargs: Any) -> BatchFeature:
        # Resizing a panorama by its shorter side can take gigabytes, for ends that the crop then drops.
        if kwargs.get("do_center_crop") and kwargs.get("do_resize") and kwargs["size"].shortest_edge:
            images = [_middle(image) for image in images]
        return super()._preprocess(images, *args, **kwargs)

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
