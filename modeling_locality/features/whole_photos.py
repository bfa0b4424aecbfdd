"""Feeding a whole photo to any ViT, so that its patches cover the photo exactly."""

from collections.abc import Sequence

from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.loading import Pretrained
from ..transforms.processors import scaling_processor

MAX_WHOLE_PATCHES = 4608  # a 512 x 2048 photo at patch 16 or a 512 x 1700 one at patch 14 is still seen whole


class WholePhotos:
    """Resizes to `input_size` (by default the photo's own), rounded to whole patches and capped in their number."""

    def __init__(self, pretrained: Pretrained, backbone: Backbone, input_size: int | Sequence[int] | None) -> None:
        size = backbone.fixed_size if input_size is None else input_size
        self.processor = scaling_processor(size, pretrained.processor)
        self.stride = backbone.last_stride
        merged = self.stride[0] // backbone.projection.stride[0]
        self.max_patches = MAX_WHOLE_PATCHES * (16 if backbone.is_windowed else 1) // merged**2

    def __call__(self, image: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """(3, height, width) uint8 -> (1, 3, height', width') `pixel_values`, sized as for a photo of `shape`."""
        shape = shape or image.shape[1:]
        size = dict(self.processor.size) if self.processor.do_resize else {}
        scale = size.get("shortest_edge", min(shape)) / min(shape)
        rows = size.get("height", shape[0] * scale) / self.stride[0]
        columns = size.get("width", shape[1] * scale) / self.stride[1]
        shrink = min(1.0, (self.max_patches / (rows * columns)) ** 0.5)
        counts = (min(max(1, round(count * shrink)), self.max_patches) for count in (rows, columns))
        height, width = (count * step for count, step in zip(counts, self.stride, strict=True))
        size = {"height": height, "width": width}
        return self.processor(image, do_resize=True, size=size, return_tensors="pt").pixel_values
