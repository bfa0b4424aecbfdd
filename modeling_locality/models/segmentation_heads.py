"""Heads that turn (batch, width, rows, columns) feature maps into class logits. None has BatchNorm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    # Comparing sizes while exporting would tie the graph to the answer.
    if not torch.compiler.is_exporting() and tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


class LinearHead(nn.Module):
    """One 1x1 convolution over the last stage."""

    reads_normalized = True

    def __init__(self, widths: Sequence[int], num_labels: int, num_channels: int) -> None:
        super().__init__()
        self.predictor = nn.Conv2d(widths[-1], num_labels, 1)

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        return self.predictor(features[-1])


class MLPHead(nn.Module):
    """LocAt's probe (arXiv 2603.04892), on the last block's output before the final LayerNorm."""

    reads_normalized = False

    def __init__(self, widths: Sequence[int], num_labels: int, num_channels: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Conv2d(widths[-1], 512, 1), nn.GroupNorm(1, 512), nn.GELU())
        self.predictor = nn.Conv2d(512, num_labels, 1)

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        return self.predictor(self.hidden(features[-1]))


def _convolve(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - stride) // 2)
    return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.GELU())


class MultiscaleHead(nn.Module):
    """A wide MLP over several stages, plus a correction at 4x the resolution that the photo's own edges guide.

    Patch tokens know what is there but not where inside the patch; two small convolutions over the photo supply that.
    The narrow fine path alone learns rare classes slowly, which is why it only corrects the wide one.
    """

    reads_normalized = True

    def __init__(self, widths: Sequence[int], num_labels: int, num_channels: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(width, 512, 1) for width in widths)
        self.fuse = nn.Sequential(nn.GroupNorm(1, 512), nn.GELU())
        self.predictor = nn.Conv2d(512, num_labels, 1)
        self.upsample = nn.Sequential(nn.Conv2d(512, 256, 1), nn.PixelShuffle(2), _convolve(64, 64))
        self.detail = nn.Sequential(_convolve(num_channels, 32, kernel=4, stride=2), _convolve(32, 64))
        self.correction = nn.Sequential(_convolve(64, 64), nn.Conv2d(64, num_labels, 1))

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        rows, columns = features[len(features) // 2].shape[-2:]  # of Swin's four stages, the one at stride 16
        pairs = zip(self.projections, features, strict=True)
        fused = self.fuse(sum(resize(project(maps), (rows, columns)) for project, maps in pairs))
        fine = (4 * rows, 4 * columns)
        detail = self.detail(resize(pixel_values.to(features[0].dtype), (8 * rows, 8 * columns)))
        return resize(self.predictor(fused), fine) + self.correction(resize(self.upsample(fused), fine) + detail)


class GuidedHead(nn.Module):
    """`MultiscaleHead`'s idea, cut to what a CPU trains fastest: narrow, channels last, and no norm at the fine scale.

    Each token also sees its neighbours, and draws its own 4x4 cells, which the photo's edges then correct.
    """

    reads_normalized = True

    def __init__(self, widths: Sequence[int], num_labels: int, num_channels: int) -> None:
        super().__init__()
        self.projection = nn.Linear(sum(widths), 256)
        self.neighbours = nn.Conv2d(256, 256, 3, padding=1, groups=256)
        self.norm = nn.LayerNorm(256)
        self.predictor = nn.Linear(256, num_labels)
        self.cells = nn.Linear(256, 4 * 4 * 32)
        self.detail = nn.Sequential(
            nn.Conv2d(num_channels, 16, 4, stride=2, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
        )
        self.correction = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, num_labels, 1))

    def forward(self, features: Sequence[Tensor], pixel_values: Tensor) -> Tensor:
        rows, columns = features[len(features) // 2].shape[-2:]
        tokens = self.projection(torch.cat([_channels_last(resize(maps, (rows, columns))) for maps in features], -1))
        tokens = F.gelu(self.norm(tokens + _channels_last(self.neighbours(_channels_first(tokens)))))
        photo = pixel_values.to(self.norm.weight.dtype)
        if not torch.compiler.is_exporting():
            photo = photo.contiguous(memory_format=torch.channels_last)
        fine = F.pixel_shuffle(_channels_first(self.cells(tokens)), 4)
        fine = fine + self.detail(resize(photo, (8 * rows, 8 * columns)))
        return resize(_channels_first(self.predictor(tokens)), (4 * rows, 4 * columns)) + self.correction(fine)


def _channels_last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _channels_first(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)


HEADS: dict[str, type[LinearHead | MLPHead | MultiscaleHead | GuidedHead]] = {
    "linear": LinearHead,
    "mlp": MLPHead,
    "multiscale": MultiscaleHead,
    "guided": GuidedHead,
}
