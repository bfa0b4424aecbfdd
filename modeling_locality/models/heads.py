# Copyright 2026 The modeling-locality authors. Licensed under the Apache License, Version 2.0.
"""The heads that read patches, and the readout that decides which patch tokens they get.

Each segmentation head takes a list of (batch, width, rows, columns) feature maps and the padded (batch, channels,
height, width) photo, and returns (batch, classes, rows, columns) logits at its own resolution.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_base import LocalityConfig
from .gaussian_bias import MIN_EXPONENT


def read_out(blocks: Sequence[Tensor], smoothing: float) -> Tensor:
    """Average (batch, rows, columns, width) tokens over `blocks`, and blur them with a Gaussian of that deviation."""
    patches = sum(blocks[1:], blocks[0]) / len(blocks)
    if not smoothing:
        return patches
    weights = []
    for length in patches.shape[1:3]:
        places = torch.arange(length, device=patches.device, dtype=torch.float32)
        exponents = -0.5 * ((places[:, None] - places) / smoothing) ** 2
        weights.append(exponents.clamp_min(MIN_EXPONENT).softmax(1).to(patches.dtype))
    return weights[1] @ (weights[0] @ patches.flatten(2)).view_as(patches)


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (batch, channels, rows, columns) maps bilinearly."""
    if not torch.compiler.is_exporting() and maps.shape[-2:] == tuple(size):  # An export must serve every size.
        return maps
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


class ProbeHead(nn.Module):
    """One logit per class and patch, from the last stage.

    `linear` is a 1x1 convolution. `mlp` is the probe of LocAt (arXiv 2603.04892), which has a hidden layer and reads
    the tokens before the final LayerNorm.
    """

    def __init__(self, config: LocalityConfig, widths: Sequence[int]) -> None:
        super().__init__()
        is_linear = config.segmentation_head == "linear"
        self.hidden = nn.Sequential() if is_linear else conv_block(widths[-1], 512, kernel=1, groups=1)
        self.predictor = nn.Conv2d(widths[-1] if is_linear else 512, config.num_labels, 1)

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        return self.predictor(self.hidden(features[-1]))


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 8) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - stride) // 2)
    return nn.Sequential(convolution, nn.GroupNorm(groups, outputs), nn.GELU())


class MultiscaleHead(nn.Module):
    """A wide MLP over several stages, as in SegFormer (arXiv 2105.15203), with 4x4 logits for each patch.

    Our addition is a correction at that resolution, which follows the photo's own edges.
    """

    def __init__(self, config: LocalityConfig, widths: Sequence[int]) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(width, 512, 1) for width in widths)
        self.fuse = nn.Sequential(nn.GroupNorm(1, 512), nn.GELU())
        self.predictor = nn.Conv2d(512, config.num_labels, 1)
        self.upsample = nn.Sequential(nn.Conv2d(512, 256, 1), nn.PixelShuffle(2), conv_block(64, 64))
        self.detail = nn.Sequential(conv_block(config.num_channels, 32, kernel=4, stride=2), conv_block(32, 64))
        self.correction = nn.Sequential(conv_block(64, 64), nn.Conv2d(64, config.num_labels, 1))

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        rows, columns = features[len(features) // 2].shape[-2:]  # In Swin, this stage has stride 16.
        pairs = zip(self.projections, features, strict=True)
        fused = self.fuse(sum(resize(project(maps), (rows, columns)) for project, maps in pairs))
        fine = (4 * rows, 4 * columns)
        detail = self.detail(resize(pixel_values.to(features[0].dtype), (8 * rows, 8 * columns)))
        return resize(self.predictor(fused), fine) + self.correction(resize(self.upsample(fused), fine) + detail)


class GuidedHead(nn.Module):
    """Our narrow `MultiscaleHead`, fast on a CPU. Each token draws 4x4 logits, which the photo corrects."""

    def __init__(self, config: LocalityConfig, widths: Sequence[int]) -> None:
        super().__init__()
        self.projection = nn.Linear(sum(widths), 256)
        self.neighbours = nn.Conv2d(256, 256, 3, padding=1, groups=256)
        self.norm = nn.LayerNorm(256)
        self.predictor = nn.Linear(256, config.num_labels)
        self.cells = nn.Linear(256, 4 * 4 * 32)
        stem = nn.Conv2d(config.num_channels, 16, 4, stride=2, padding=1)
        self.detail = nn.Sequential(stem, nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU())
        self.correction = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, config.num_labels, 1))

    @torch.no_grad()
    def start_from_edges(self) -> None:
        """Initialise the layers that read the photo as edge filters, strong enough for faint lines, if untrained."""
        if self.get_parameter("detail.0.bias").any():
            return
        for layer in ("detail.0", "detail.2", "correction.0"):
            nn.init.kaiming_normal_(self.get_parameter(f"{layer}.weight"))
        filters = self.get_parameter("detail.0.weight")
        filters.sub_(filters.mean((2, 3), keepdim=True)).mul_(4)

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        rows, columns = features[len(features) // 2].shape[-2:]
        tokens = self.projection(torch.cat([resize(maps, (rows, columns)).movedim(1, 3) for maps in features], dim=3))
        tokens = F.gelu(self.norm(tokens + self.neighbours(tokens.movedim(3, 1)).movedim(1, 3)))
        photo = pixel_values.to(self.norm.weight.dtype)
        if not torch.compiler.is_exporting():
            photo = photo.contiguous(memory_format=torch.channels_last)
        fine = F.pixel_shuffle(self.cells(tokens).movedim(3, 1), 4)
        fine = fine + self.detail(resize(photo, (8 * rows, 8 * columns)))
        return resize(self.predictor(tokens).movedim(3, 1), (4 * rows, 4 * columns)) + self.correction(fine)


HEADS = {"linear": ProbeHead, "mlp": ProbeHead, "multiscale": MultiscaleHead, "guided": GuidedHead}


class PatchHead(nn.Module):
    """A classifier's head that also says where each class is. It is our own, and `classification/fast` trains it.

    It reads the (batch, width, rows, columns) maps of several blocks. `classifier` scores the mean of the salient
    patches, as in attention-based multiple-instance learning (arXiv 1802.04712), so that a small defect can decide a
    photo's class. `patch_classifier` scores each patch against "nothing", and learns only from patch labels.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, num_labels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.empty(width))
        self.register_buffer("std", torch.empty(width))
        self.saliency = nn.Linear(width, 1, bias=False)
        self.classifier = nn.Linear(width, num_labels)
        self.patch_classifier = nn.Linear(width, num_labels)

    def standardize(self, features: Sequence[Tensor]) -> Tensor:
        """Join the maps into (batch, patches, width), with the mean and the deviation of the training patches."""
        patches = torch.cat([maps.flatten(2).mT for maps in features], dim=2)
        return (patches - self.mean) / self.std

    def pool(self, patches: Tensor) -> Tensor:
        return (self.saliency(patches).softmax(1).mT @ patches)[:, 0]

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the photo's (batch, classes) logits, and the patches' (batch, classes, rows, columns) logits."""
        patches = self.standardize(features)
        patch_logits = self.patch_classifier(patches).mT.unflatten(2, features[0].shape[2:])
        return self.classifier(self.pool(patches)), patch_logits


def with_nothing(patch_logits: Tensor) -> Tensor:
    """Add a last class, "nothing", whose logit is 0, to (batch, classes, rows, columns) logits."""
    return F.pad(patch_logits, (0, 0, 0, 0, 0, 1))
