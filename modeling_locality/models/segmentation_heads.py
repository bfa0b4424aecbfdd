"""Heads that turn (batch, width, rows, columns) feature maps into class logits. None has BatchNorm."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(maps.shape[-2:]) == tuple(size):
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


HEADS: dict[str, type[LinearHead | MLPHead | MultiscaleHead]] = {
    "linear": LinearHead,
    "mlp": MLPHead,
    "multiscale": MultiscaleHead,
}
