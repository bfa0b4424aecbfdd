"""The collage protocol, which gives a dense score to any model from a classification data set.

Four images are put side by side, and each pixel's label is the class of the image that it comes from. So a patch token
scores only if it holds the class of its own place, and not that of the picture as a whole. The collage is shifted by
half a patch, which puts the seams inside patches, as the edges of real objects are.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...backbones.backbone import Backbone
from ...backbones.hooks import HookedModel
from ...backbones.loading import ModelSource, open_backbone
from ...core.devices import precision
from ...core.errors import UserError
from ...core.progress import progress
from ...data.inputs import Images
from ...data.labels import Trained
from ...data.loading import load_labelled
from ...data.options import DataOptions, MaskOptions, require_no_mask_options
from ...data.rows import ImageRows, Rows
from ...metrics.intervals import score_interval
from ...metrics.iou import ConfusionMatrix
from ...models import LocalityImageProcessor
from ...models.image_processing_locality import resized_argmax
from ...transforms.photos import Intensity
from ..features.patches import PatchHook
from .hummingbird import patch_histograms
from .options import EvaluationOptions
from .scored import Scored

RIDGE = 1e-3  # the penalty per patch, on standardised features
MAX_CLASSES = 2000  # each image gets a confusion matrix of its own


class Labelled(NamedTuple):
    pixel_values: Tensor  # (images, 3, height, width)
    masks: Tensor  # (images, height, width) class ids


def labelled_batches(
    rows: ImageRows, processor: Callable[[], LocalityImageProcessor], batch_size: int
) -> Iterator[Labelled]:
    """Yield the images with masks of one class each, in a fixed random order, since data is often sorted by class."""
    order = np.random.default_rng(0).permutation(len(rows)).tolist()
    for batch in Images(rows[index] for index in progress(order, "Extracting features")).batches(processor, batch_size):
        masks = torch.tensor(batch.labels).view(-1, 1, 1).expand(-1, *batch.pixel_values.shape[2:])
        yield Labelled(batch.pixel_values, masks)


def make_collages(images: Labelled, backbone: Backbone) -> Labelled:
    """Join every four images into a collage of whole patches. The first images fill up the last collage."""
    fours = torch.arange(4 * ((len(images.masks) + 3) // 4)) % len(images.masks)
    pixel_values = images.pixel_values[fours]
    stride = np.array(backbone.last_stride)
    if backbone.fixed_size:  # The images shrink, so that the collage has the one size that this encoder takes.
        size = np.array(backbone.covered_size(backbone.fixed_size))
        tile = (size // stride // 2 + 1) * stride
        pixel_values = F.interpolate(pixel_values, tile.tolist(), mode="bilinear", antialias=True)
        top, left = stride // 2
    else:
        tile = np.array(pixel_values.shape[2:])
        top, left = (tile + stride // 2 - stride) % stride
        size = np.array(backbone.covered_size(tuple(2 * tile - (top, left))))

    def join(tiles: Tensor) -> Tensor:
        upper = torch.cat([tiles[0::4], tiles[1::4]], dim=-1)
        lower = torch.cat([tiles[2::4], tiles[3::4]], dim=-1)
        return torch.cat([upper, lower], dim=-2)[..., top : top + size[0], left : left + size[1]]

    return Labelled(join(pixel_values), join(images.masks[fours, :1, :1].expand(-1, *tile.tolist())))


class PatchProbe:
    """A linear probe from a patch token to its pixels' class shares, fitted by ridge regression in constant memory."""

    def __init__(self, num_labels: int) -> None:
        self.matrix = ConfusionMatrix(num_labels)
        self.image_counts: list[np.ndarray] = []
        self._moments: Tensor | int = 0  # the sum over patches of [token, 1] times [token, 1, class shares]

    def add(self, patches: Tensor, mask: Tensor) -> None:
        """Add one training image, as (rows, columns, width) features and the mask that they cover."""
        inputs = F.pad(patches.flatten(0, 1).double(), (0, 1), value=1)
        shares = F.normalize(patch_histograms(mask, (patches.shape[0], patches.shape[1]), self.matrix.num_labels), p=1)
        self._moments = inputs.T @ torch.cat([inputs, shares.double()], dim=1) + self._moments

    def fit(self) -> None:
        assert isinstance(self._moments, Tensor)
        width = len(self._moments) - 1
        means = self._moments / self._moments[width, width]
        products, targets = means.split([width + 1, self.matrix.num_labels], dim=1)
        variances = products.diagonal() - products[width] ** 2  # It is 0 for the constant, which is not penalised.
        self._weights = torch.linalg.solve(products + torch.diag(RIDGE * variances + 1e-9), targets).float()

    def score(self, patches: Tensor, mask: Tensor) -> None:
        class_scores = patches @ self._weights[:-1] + self._weights[-1]
        predicted = resized_argmax(class_scores.permute(2, 0, 1).contiguous(), mask.shape)
        self.image_counts.append(self.matrix.add_image(predicted, mask).class_counts())


def score_collage(source: ModelSource, data: DataOptions, masks: MaskOptions, options: EvaluationOptions) -> Scored:
    require_no_mask_options(masks, "the collage protocol")
    pretrained, backbone = open_backbone(source, device=options.device)
    loaded = load_labelled(data, trained=Trained(intensity=Intensity.of(pretrained.stored_processor)))
    train = _require_collages(loaded.rows["train"], "training")
    held_out = _require_collages(loaded.rows["eval"], "scored")
    if len(loaded.class_names) > MAX_CLASSES:
        raise UserError(f"The collage protocol takes at most {MAX_CLASSES} classes; got {len(loaded.class_names)}.")
    processor = pretrained.batch_processor(options.input_size)
    hook = PatchHook(backbone)
    model = HookedModel(backbone, [hook])
    on_collages = PatchProbe(len(loaded.class_names))
    on_singles = PatchProbe(len(loaded.class_names))

    def each_image(rows: ImageRows) -> Iterator[tuple[PatchProbe, Tensor, Tensor]]:
        for singles in labelled_batches(rows, processor, 4 * max(options.batch_size // 4, 1)):
            for probe, images in ((on_singles, singles), (on_collages, make_collages(singles, backbone))):
                with precision(backbone.encoder, options.bf16):
                    model(images.pixel_values)
                for patches, mask in zip(hook.features().cpu(), images.masks, strict=True):
                    yield probe, patches, mask

    for probe, patches, mask in each_image(train):
        probe.add(patches, mask)
    on_collages.fit()
    on_singles.fit()
    for probe, patches, mask in each_image(held_out):
        probe.score(patches, mask)

    record = on_collages.matrix.compute()
    del record["num_pixels"]  # It depends on the patch size, and must not keep two models from being compared.
    record |= {
        "single_mean_iou": on_singles.matrix.compute()["mean_iou"],
        "single_mean_iou_interval": score_interval(on_singles.image_counts),
        "samples": len(held_out),
        "train_samples": len(train),
        "split": loaded.eval_name,
        "protocol": "collage",
        "class_names": loaded.class_names,
    }
    return Scored.with_interval(record, "mean_iou", on_collages.image_counts)


def _require_collages(rows: Rows, part: str) -> ImageRows:
    if not isinstance(rows, ImageRows):
        raise UserError("The collage protocol shuffles the images, so it cannot read a stream. Leave out `streaming`.")
    if len(rows) < 4:
        raise UserError(f"A collage takes four images, and there are only {len(rows)} {part} ones.")
    return rows
