"""The image processor of the locality ViT and Swin."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .locality_base import NEEDS_PACKAGE, Extensions, resize

SCORES_AT_ONCE = 2**25


def resized_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return the class map of (classes, rows, columns) logits at `size`, resizing a few classes at a time."""
    height, width = map(int, size)
    best = logits.new_full((height, width), -torch.inf, dtype=torch.float32)
    ids = logits.new_zeros((height, width), dtype=torch.long)
    step = max(1, SCORES_AT_ONCE // (height * width))
    for start in range(0, len(logits), step):
        scores, indices = resize(logits[None, start : start + step].float(), (height, width))[0].max(0)
        torch.where(scores > best, indices.add_(start), ids, out=ids)
        torch.maximum(scores, best, out=best)
    return ids


class LocalityImageProcessor(TorchvisionBackend):
    """Resizes, centre-crops and normalises, with the arguments of transformers' own image processors."""

    _auto_class = "AutoImageProcessor"
    do_convert_rgb = do_resize = do_rescale = do_normalize = True
    do_center_crop = False
    size = {"height": 224, "width": 224}
    resample = Image.Resampling.BICUBIC
    image_mean = IMAGENET_DEFAULT_MEAN
    image_std = IMAGENET_DEFAULT_STD
    tile_size: list[int] | None = None  # the tiles that `modeling_locality.predict` cuts very large photos into
    mask_options: dict[str, Any] | None = None  # how the training masks were read
    intensity: dict[str, Any] | None = None  # the `window` and `bands` that turn a sensor's values into 8-bit RGB

    def read_for_pipeline(self, image: Any, upright: bool = True) -> Image.Image:
        """Return a path, a PIL image or a sensor's array as the 8-bit RGB picture that the model expects.

        Pipelines clip to 8 bits before a processor sees the image, so pass sensor images through this first.
        """
        if Extensions.read_image is not None:
            return Extensions.read_image(image, upright, **self.intensity or {})
        if any((self.intensity or {}).values()):
            raise ValueError(f"This model was trained on sensor images, and reading those {NEEDS_PACKAGE}")
        if not isinstance(image, Image.Image):
            image = Image.open(image)
        # Pillow opens 16-bit colour as "RGB". Only the raw mode in `tile` shows the depth.
        if image.mode.startswith(("I", "F")) or re.search(";16[BLN]", str(getattr(image, "tile", ""))):
            raise ValueError(f"An image of more than 8 bits {NEEDS_PACKAGE}")
        image = ImageOps.exif_transpose(image) if upright else image
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")

    def fetch_images(self, images: Any) -> Any:
        is_file = isinstance(images, str | os.PathLike) and os.path.isfile(images)  # noqa: PTH113 (base64 is too long)
        return self.read_for_pipeline(images) if is_file else super().fetch_images(images)

    def process_image(self, image: Any, do_convert_rgb: bool | None = None, **kwargs: Any) -> Tensor:
        is_sensor_array = isinstance(image, np.ndarray) and any((self.intensity or {}).values())
        if do_convert_rgb and (isinstance(image, Image.Image) or is_sensor_array):
            image = self.read_for_pipeline(image, upright=False)
            kwargs["input_data_format"] = "channels_first"
        return super().process_image(image, do_convert_rgb=do_convert_rgb, **kwargs)

    def _preprocess(self, images: list[Tensor], *args: Any, **kwargs: Any) -> BatchFeature:
        if kwargs.get("do_center_crop") and kwargs.get("do_resize") and kwargs["size"].shortest_edge:
            # Resizing a panorama can take gigabytes, for ends that the crop drops. Cut it to 32:1 first.
            for index, image in enumerate(images):
                height, width = image.shape[-2:]
                top = max(height - 32 * width, 0) // 2
                left = max(width - 32 * height, 0) // 2
                images[index] = image[..., top : height - top, left : width - left]
        return super()._preprocess(images, *args, **kwargs)

    def post_process_semantic_segmentation(
        self, outputs: Any, target_sizes: Sequence | None = None, return_segmentation_scores: bool = False
    ) -> list:
        """Return each image's class ids at its (height, width) in `target_sizes`, as Segformer's processor does."""
        if target_sizes is None:
            target_sizes = [outputs.logits.shape[2:]] * len(outputs.logits)
        if len(target_sizes) != len(outputs.logits):
            raise ValueError(f"Got {len(target_sizes)} target sizes for {len(outputs.logits)} images.")
        pairs = zip(outputs.logits.detach(), target_sizes, strict=True)
        if not return_segmentation_scores:
            return [resized_argmax(logits, size) for logits, size in pairs]
        resized = (resize(logits[None].float(), (int(size[0]), int(size[1])))[0] for logits, size in pairs)
        if not return_segmentation_scores:
            return [scores.argmax(0) for scores in resized]
        # Older releases of transformers lack this class, and can run all the rest.
        from transformers.image_processing_outputs import SemanticSegmentationPostProcessorOutput as Output

        return [Output({"segmentation": scores.argmax(0), "segmentation_scores": scores}) for scores in resized]
