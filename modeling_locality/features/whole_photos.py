"""Resizes a whole photo for any ViT, without cropping, so that the patch grid covers the photo exactly."""

from collections.abc import Sequence

from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.loading import Pretrained
from ..models import as_pair
from ..transforms.processors import scaling_processor

MAX_WHOLE_PATCHES = 4608  # This holds a 512 x 2048 photo at patch 16, or a 512 x 1700 one at patch 14.


class WholePhotos:
    """Resizes to `input_size` (by default the photo's own), rounded to whole patches and capped in their number."""

    def __init__(self, pretrained: Pretrained, backbone: Backbone, input_size: int | Sequence[int] | None) -> None:
        fixed = backbone.fixed_size
        if fixed and (input_size is None or as_pair(input_size) in (fixed, backbone.covered_size(fixed))):
            input_size = backbone.covered_size(fixed)
        self.processor = scaling_processor(input_size, pretrained.processor)
        self.stride = backbone.last_stride
        # Swin's cost is linear in the patches, so its first stage may have 16 times as many. Each later one has 1/4.
        self.max_patches = MAX_WHOLE_PATCHES * (16 if backbone.is_windowed else 1) // 4 ** (backbone.stages - 1)

    def __call__(self, image: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Return `pixel_values` with a batch of one for a uint8 image. `shape` sizes it as a photo of that shape."""
        shape = shape or image.shape[1:]
        size = dict(self.processor.size) if self.processor.do_resize else {}
        scale = size.get("shortest_edge", min(shape)) / min(shape)
        rows = size.get("height", shape[0] * scale) / self.stride[0]
        columns = size.get("width", shape[1] * scale) / self.stride[1]
        shrink = min(1.0, (self.max_patches / (rows * columns)) ** 0.5)
        rows = min(max(1, round(rows * shrink)), self.max_patches)
        columns = min(max(1, round(columns * shrink)), self.max_patches)
        size = {"height": rows * self.stride[0], "width": columns * self.stride[1]}
        return self.processor(image, do_resize=True, size=size, return_tensors="pt").pixel_values
