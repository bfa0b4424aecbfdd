"""Extracts patch features, attention maps and Gaussian biases from whole, uncropped images."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.features.attention import AttentionMapHook
from ..analysis.features.frames import FeatureOptions, Frame, PhotoBatcher
from ..analysis.features.gaussians import GaussianParameters, collect_gaussians
from ..analysis.features.patches import patch_batches
from ..backbones.backbone import Backbone
from ..backbones.loading import ModelSource, announce, open_backbone
from ..core.devices import precision
from ..core.errors import UserError
from ..core.options import parse_options
from ..core.output_folder import OutputFolder
from ..data.inputs import ImageInput, find_images
from ..data.options import DataOptions
from ..reports.features_result import Features, require_free_for_features, write_features
from ..reports.maps import Maps
from ..transforms.photos import Intensity
from . import NOT_FOR_PREDICTING

Batches = Iterator[tuple[Tensor, list[Frame]]]


def _prepare(
    model: ModelSource, images: ImageInput, options: dict[str, Any], *, one_grid: bool
) -> tuple[Backbone, Batches, bool]:
    """Return the backbone, the batches and whether to use bfloat16. `one_grid` resizes all images to one patch grid."""
    if images is None:
        raise UserError("`images` is None.")
    image_processor = options.pop("image_processor", None)
    settings, data_options = parse_options(options, FeatureOptions, DataOptions, omit=NOT_FOR_PREDICTING)
    announce(model, None if isinstance(model, nn.Module) else settings.device, settings.bf16)
    pretrained, backbone = open_backbone(model, image_processor, settings.device)
    processor = pretrained.stored_processor
    found = find_images(images, settings.max_images, "all", Intensity.of(processor), data_options)
    batches = PhotoBatcher(pretrained, backbone, settings).batches(found.for_model(processor), one_grid)
    return backbone, batches, settings.bf16


def extract_features(model: ModelSource, images: ImageInput, **options: Any) -> Features:
    """Return each image's patch features and pooled vector. The result is held in memory.

    Photos are never cropped. All are resized to one grid of patches, which has the median shape of the first five.

    Args:
        model: Anything that `analyze` takes: a Hub id, a folder or a model.
        images: A Hub id, folder or zip; one image or a list of them (PIL, path, or a height x width x channels array);
            a Dataset; or ready `pixel_values`.
        options: `input_size` (a shorter side, or height and width), `batch_size`, `max_images`, `device`, `bf16`,
            `image_processor`, and the flags that say how to read data.

    Returns:
        A result with `patches` as (images, rows, columns, width), `pooled`, `pca()`, `similarity()` and `save()`.
    """
    batches = patch_batches(*_prepare(model, images, options, one_grid=True))
    patches, pooled, outliers, frames = zip(*batches, strict=True)
    return Features(torch.cat(patches), torch.cat(pooled), torch.cat(outliers), list(chain.from_iterable(frames)))


def attention_maps(
    model: ModelSource,
    images: ImageInput,
    *,
    layer: int = -1,
    query: Sequence[float] | None = None,
    rollout: bool = False,
    **options: Any,
) -> Maps:
    """Return where one query attends in each image.

    Args:
        model: Anything that `analyze` takes.
        images: As for `extract_features`.
        layer: The block, from 0. Negative numbers count from the end.
        query: (x, y), in pixels of the image as it was given. By default the query is CLS. A model without CLS uses
            its pooling head, or, if it pools by the mean, the mean attention of all patches.
        rollout: Follow the attention back to the input through every block up to `layer`, with heads averaged and
            half of each step on the residual path. The result has one head.
        options: As for `extract_features`.

    Returns:
        A result whose `maps` are (images, heads, rows, columns) probabilities, as the model computed them. A map sums
        to less than 1 by the attention that went to CLS and registers.
    """
    if rollout:
        options.setdefault("batch_size", 1)
    backbone, batches, bf16 = _prepare(model, images, options, one_grid=True)
    read = AttentionMapHook(backbone, layer, query, rollout)
    maps = []
    frames = []
    for pixel_values, framed in batches:
        with precision(backbone.encoder, bf16):
            maps.append(read(pixel_values, framed))
        frames += framed
    where = "the pooling head" if read.reads_pooling_head else f"block {read.layer + 1}"
    points = {} if query is None else dict.fromkeys(range(len(frames)), query)
    return Maps(torch.cat(maps), frames, f"{'Rollout to' if rollout else 'Attention in'} {where}", points)


def gaussian_parameters(model: ModelSource, images: ImageInput, **options: Any) -> GaussianParameters:
    """Return the Gaussian bias that every patch predicts, in every block and head.

    Args:
        model: A ViT with the Gaussian bias: a Hub id, a folder or a model.
        images: As for `extract_features`.
        options: As for `extract_features`.

    Returns:
        A result whose `variances` are (images, blocks, heads, rows, columns, 2), in patches squared, with the vertical
        one first. Its `strengths` lack the last axis.
    """
    return collect_gaussians(*_prepare(model, images, options, one_grid=True))


def features_to_folder(model: str, images: ImageInput, output_dir: str, mask_background: bool, **options: Any) -> Path:
    """Stream each photo's features, at its own shape, and its PCA picture to `output_dir`."""
    output = OutputFolder(output_dir)
    require_free_for_features(output)
    return write_features(patch_batches(*_prepare(model, images, options, one_grid=False)), output, mask_background)
