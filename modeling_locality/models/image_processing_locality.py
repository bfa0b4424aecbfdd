# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The image processor of the locality ViT and Swin."""

import copy
import math
import os
import re
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop
from transformers import BaseImageProcessor, BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, make_flat_list_of_images
from transformers.processing_utils import ImagesKwargs

from .configuration_base import as_pair
from .heads import resize
from .image_modes import rgb_tensor

SIZE_FIELDS = ("do_resize", "size", "do_center_crop", "crop_size")
_IS_CONVERTED = "locality_bands_are_chosen"  # a key of `Image.info`, which survives a pipeline's own conversions
_SAMPLES_PER_PIXEL, _GDAL_NO_DATA = 277, 42113  # TIFF tags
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


def output_size(processor: BaseImageProcessor) -> tuple[int, int] | None:
    """Return the (height, width) that an image processor gives every image, or None if it varies."""
    for switch, name in (("do_center_crop", "crop_size"), ("do_resize", "size")):
        size = dict(getattr(processor, name, None) or {})
        if getattr(processor, switch, False) and size.get("height") and size.get("width"):
            return size["height"], size["width"]
    return None


def crop_settings(size: int | Sequence[int], crop_ratio: float = 1.0) -> dict[str, Any]:
    """Return the settings that resize the shorter side to `size / crop_ratio`, and then crop the centre to `size`."""
    height, width = as_pair(size)
    resized = {"shortest_edge": math.floor(height / crop_ratio)}
    if height != width:  # the photo is squeezed into a rectangular size
        resized = {"height": math.floor(height / crop_ratio), "width": math.floor(width / crop_ratio)}
    return {"size": resized, "do_center_crop": True, "crop_size": {"height": height, "width": width}}


def at_size(processor: "LocalityImageProcessor", size: int | Sequence[int]) -> "LocalityImageProcessor":
    """Return a processor with another output size, and the same normalisation and crop ratio."""
    current = output_size(processor)
    height, width = as_pair(size)
    if current == (height, width):
        return processor
    if current and not processor.do_center_crop:
        framing = LocalityImageProcessor(size={"height": height, "width": width})
    else:
        crop_ratio = min(current) / min(dict(processor.size).values()) if current and processor.do_resize else 1.0
        framing = LocalityImageProcessor(**crop_settings(size, crop_ratio))
    changed = copy.copy(processor)
    for name in SIZE_FIELDS:
        setattr(changed, name, getattr(framing, name))
    return changed


def _pillow_would_cut(image: Image.Image) -> bool:
    """Say whether Pillow would lose bits, bands or no-data marks of a file that it has opened but not yet decoded."""
    tags = getattr(image, "tag_v2", {})
    # Pillow opens 16-bit colour as "RGB". Only the raw mode in `tile` shows the depth.
    is_deep_colour = len(image.getbands()) > 1 and re.search(";16[BLN]", str(getattr(image, "tile", "")))
    has_no_data = _GDAL_NO_DATA in tags and image.mode.startswith(("I", "F"))
    return bool(is_deep_colour) or has_no_data or tags.get(_SAMPLES_PER_PIXEL, 1) > len(image.getbands())


def _is_called_by_pipeline() -> bool:
    """Say whether a pipeline is calling. An image that one has clipped looks like any other 8-bit image."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("transformers.pipelines.") for name in modules)


class LocalityImageProcessorKwargs(ImagesKwargs, total=False):  # type: ignore[call-arg]
    """transformers' arguments, and `do_reduce_labels`: ignore 0 in `segmentation_maps`, and lower the rest by 1."""

    do_reduce_labels: bool


class LocalityImageProcessor(TorchvisionBackend):
    """Turns images into (batch, channels, height, width) `pixel_values`, and masks into `labels` that match them.

    It resizes, centre-crops and normalises, with the arguments of transformers' own processors, such as Segformer's.
    """

    _auto_class = "AutoImageProcessor"
    valid_kwargs = LocalityImageProcessorKwargs
    do_convert_rgb = do_resize = do_rescale = do_normalize = True
    do_center_crop = do_reduce_labels = False
    size = {"height": 224, "width": 224}
    resample = Image.Resampling.BICUBIC
    image_mean = IMAGENET_DEFAULT_MEAN
    image_std = IMAGENET_DEFAULT_STD
    rounds_crop: bool = False  # whether the centre crop's offset is rounded, as in timm, and not floored
    tile_size: list[int] | None = None  # the tiles that `modeling_locality.predict` cuts very large photos into
    mask_options: dict[str, Any] | None = None  # how the training masks were read
    intensity: dict[str, Any] | None = None  # the `window` and `bands` that turn a sensor's values into 8-bit RGB

    def without_crop(self) -> "LocalityImageProcessor":
        """Return a processor that keeps the whole photo, at the same scale. Its tiles have the size of the crop."""
        if not self.do_center_crop:
            return self
        changed = copy.copy(self)
        changed.do_center_crop = False
        changed.tile_size = self.tile_size or [self.crop_size["height"], self.crop_size["width"]]
        return changed

    def read_for_pipeline(self, image: Any, upright: bool = True) -> Image.Image:
        """Return a path, a PIL image or a sensor's array as the 8-bit RGB picture that the model expects.

        Pipelines clip to 8 bits before a processor sees the image, so pass sensor images through this first. Files
        are opened with Pillow. Give one that it cannot read whole, such as a TIFF of five bands, as an array.

        Args:
            image: The image. An array is (height, width, bands).
            upright: Apply the EXIF orientation.
        """
        intensity = self.intensity or {}
        advice = "Pass its (height, width, bands) values as an array, such as `modeling_locality.read_image(path)`."
        if isinstance(image, Image.Image) and _IS_CONVERTED in image.info:
            return image.convert("RGB")
        if isinstance(image, Image.Image) and intensity.get("window") and _is_called_by_pipeline():
            raise ValueError(
                "This model reads sensor values of more than 8 bits, but the pipeline has clipped the image to 8 bits. "
                "Call `pipe(pipe.image_processor.read_for_pipeline(path))`."
            )
        if isinstance(image, str | os.PathLike):
            try:
                image = Image.open(image)
            except Image.UnidentifiedImageError:
                raise ValueError(f"Pillow cannot read {image}. {advice}") from None
        if isinstance(image, Image.Image):
            if _pillow_would_cut(image):
                raise ValueError(f"Pillow would lose some of this image's bits or bands. {advice}")
            has_four_bands = image.format == "TIFF" and image.mode == "RGBA"  # The fourth may be near infrared.
            image = ImageOps.exif_transpose(image) if upright else image
            image = np.asarray(image) if has_four_bands else image
        picture = Image.fromarray(rgb_tensor(image, **intensity).permute(1, 2, 0).numpy())
        picture.info[_IS_CONVERTED] = True
        return picture

    def preprocess(self, images: Any, segmentation_maps: Any = None, **kwargs: Any) -> BatchFeature:
        """Return `pixel_values`, and with (height, width) `segmentation_maps` of class ids also `labels`."""
        return super().preprocess(images, segmentation_maps, **kwargs)

    def _preprocess_image_like_inputs(self, images: Any, segmentation_maps: Any = None, **kwargs: Any) -> BatchFeature:
        photos = self._prepare_image_like_inputs(images, **kwargs)
        if segmentation_maps is None:
            return self._preprocess(photos, **kwargs)
        maps = make_flat_list_of_images(segmentation_maps, expected_ndims=2)
        if len(maps) != len(photos):
            raise ValueError(f"Got {len(maps)} segmentation maps for {len(photos)} images.")
        masks = []
        for mask, photo in zip(maps, photos, strict=True):
            ids = mask.long() if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask, dtype=np.int64))
            if ids.shape != photo.shape[1:]:
                raise ValueError(
                    f"A segmentation map must be class ids of its image's (height, width), {tuple(photo.shape[1:])}; "
                    f"got {tuple(ids.shape)}."
                )
            if kwargs["do_reduce_labels"]:
                ids = torch.where((ids <= 0) | (ids == 255), 255, ids - 1)
            masks.append(ids[None].to(photo.device, torch.float32) - 255)  # Padding is 0, and so becomes 255 below.
        tensor_type = kwargs["return_tensors"]
        batch = self._preprocess(photos, **kwargs)
        kwargs |= {"do_rescale": False, "do_normalize": False, "return_tensors": None}
        kwargs |= {"resample": InterpolationMode.NEAREST_EXACT}
        labels = [ids[0].long() + 255 for ids in self._preprocess(masks, **kwargs)["pixel_values"]]
        return BatchFeature({**batch, "labels": labels}, tensor_type)

    def fetch_images(self, images: Any) -> Any:
        is_file = isinstance(images, str | os.PathLike) and os.path.isfile(images)  # noqa: PTH113 (base64 is too long)
        return self.read_for_pipeline(images) if is_file else super().fetch_images(images)

    def process_image(self, image: Any, do_convert_rgb: bool | None = None, **kwargs: Any) -> Tensor:
        is_sensor_array = isinstance(image, np.ndarray) and (
            any((self.intensity or {}).values()) or (image.dtype == np.uint16 and image.shape[-1] <= 4)
        )
        if do_convert_rgb and (isinstance(image, Image.Image) or is_sensor_array):
            image = self.read_for_pipeline(image, upright=False)
            kwargs["input_data_format"] = "channels_first"
        return super().process_image(image, do_convert_rgb=do_convert_rgb, **kwargs)

    def center_crop(self, image: Tensor, size: Any, **kwargs: Any) -> Tensor:
        if self.rounds_crop:
            return center_crop(image, [size.height, size.width])
        return super().center_crop(image, size, **kwargs)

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
        logits_size = tuple(outputs.logits.shape[2:])
        is_crop = self.do_center_crop and logits_size == output_size(self)
        if is_crop and any(tuple(size) != logits_size for size in target_sizes):
            raise ValueError(
                "This processor crops each photo's centre, so the mask does not cover the photo. Set its "
                "`do_center_crop` to False, or load it with `do_center_crop=False`."
            )
        pairs = zip(outputs.logits.detach(), target_sizes, strict=True)
        if not return_segmentation_scores:
            return [resized_argmax(logits, size) for logits, size in pairs]
        resized = (resize(logits[None].float(), (int(size[0]), int(size[1])))[0] for logits, size in pairs)
        # Older releases of transformers lack this class, and can run all the rest.
        from transformers.image_processing_outputs import SemanticSegmentationPostProcessorOutput as Output

        return [Output({"segmentation": scores.argmax(0), "segmentation_scores": scores}) for scores in resized]
