"""`extract_features`, `attention_maps`, and the `features` command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..backbones.loading import ModelSource, announce, open_backbone
from ..core.devices import precision
from ..core.errors import UserError
from ..core.output_folder import OutputFolder
from ..core.storage import Json
from ..data.decoding.photos import Intensity
from ..data.inputs import ImageInput, find_images
from ..data.options import DataOptions
from ..features.attention import AttentionReader
from ..features.frames import FeatureOptions, Frame, Framer
from ..features.patches import patch_batches
from ..reports.feature_files import require_free_for_features, write_features
from ..reports.features_result import Features
from ..reports.maps import Maps
from .options import NOT_FOR_PREDICTING, require_known, values_of

Batches = Iterator[tuple[Tensor, list[Frame]]]


def _open(model: ModelSource, images: ImageInput, options: Json, one_grid: bool) -> tuple[Backbone, Batches, bool]:
    """Return the model, the images' batches, and whether to run in bfloat16."""
    if images is None:
        raise UserError("`images` is None.")
    image_processor = options.pop("image_processor", None)
    require_known(options, FeatureOptions, DataOptions, omit=NOT_FOR_PREDICTING)
    settings = FeatureOptions(**values_of(FeatureOptions, options))
    announce(model, None if isinstance(model, nn.Module) else settings.device, settings.bf16)
    pretrained, backbone = open_backbone(model, image_processor, settings.device)
    processor = pretrained.stored_processor
    found = find_images(images, settings.max_images, "all", Intensity.of(processor), **values_of(DataOptions, options))
    return backbone, Framer(pretrained, backbone, settings).batches(found.for_model(processor), one_grid), settings.bf16


def extract_features(model: ModelSource, images: ImageInput, **options: Any) -> Features:
    """Return each image's patch features and pooled vector. The result is held in memory.

    Photos are never cropped. All get one grid, in the median shape of the first five.

    Args:
        model: Anything that `analyze` takes: a Hub id, a folder or a model.
        images: A Hub id, folder or zip; one image or a list of them (PIL, path, or a height x width x channels array);
            a Dataset; or ready `pixel_values`.
        options: `input_size` (a shorter side, or height and width), `batch_size`, `max_images`, `device`, `bf16`,
            `image_processor`, and the flags that say how to read data.

    Returns:
        A result with `patches` as (images, rows, columns, width), `pooled`, `pca()`, `similarity()` and `save()`.
    """
    patches, pooled, outliers, frames = zip(*patch_batches(*_open(model, images, options, True)), strict=True)
    return Features(
        torch.cat(patches), torch.cat(pooled), torch.cat(outliers), [each for part in frames for each in part]
    )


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
        query: (x, y), in pixels of the image as it was given. By default CLS. Where there is none, the pooling head,
            or for a model that pools by the mean, the mean of all patches' attention.
        rollout: Follow the attention back to the input through every block up to `layer`, with heads averaged and
            half of each step on the residual path. The result has one head.
        options: As for `extract_features`.

    Returns:
        A result whose `maps` are (images, heads, rows, columns) probabilities, as the model computed them. What a map
        lacks of 1 went to prefix tokens.
    """
    backbone, batches, bf16 = _open(model, images, ({"batch_size": 1} if rollout else {}) | options, True)
    read, maps, frames = AttentionReader(backbone, layer, query, rollout), [], []
    for pixel_values, framed in batches:
        with precision(backbone.encoder, bf16):
            maps.append(read(pixel_values, framed))
        frames += framed
    where = "the pooling head" if read.reads_pooling_head else f"block {read.layer + 1}"
    points = {} if query is None else dict.fromkeys(range(len(frames)), query)
    return Maps(torch.cat(maps), frames, f"{'Rollout to' if rollout else 'Attention in'} {where}", points)


def features_to_folder(model: str, images: ImageInput, folder: Path, mask_background: bool, **options: Any) -> Path:
    """Stream each photo's features, at its own shape, and its PCA picture to `folder`."""
    output = OutputFolder(folder)
    require_free_for_features(output)
    return write_features(patch_batches(*_open(model, images, options, False)), output, mask_background)
