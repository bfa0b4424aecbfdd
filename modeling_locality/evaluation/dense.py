"""Feeding a whole photo to any ViT, so that its patches cover the photo exactly."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..analysis.subjects import Subject
from ..conversion.preprocessing import scaling_processor
from ..conversion.pretrained import Pretrained
from ..inference.segmenting import MAX_WHOLE_PATCHES


class WholePhotos:
    """Resizes to `input_size` (by default the photo's own), rounded to whole patches and capped in their number."""

    def __init__(self, pretrained: Pretrained, subject: Subject, input_size: int | Sequence[int] | None) -> None:
        embedding = getattr(subject.encoder, "patch_embed", None)
        if input_size is None and getattr(embedding, "strict_img_size", False):
            input_size = embedding.img_size  # type: ignore[union-attr]
        self.processor: Any = scaling_processor(input_size, pretrained.processor)
        self.stride = subject.projection.stride
        self.max_patches = MAX_WHOLE_PATCHES * (16 if subject.is_windowed else 1)

    def __call__(self, image: Tensor) -> Tensor:
        """(3, height, width) uint8 -> (1, 3, height', width') `pixel_values`."""
        size = dict(self.processor.size) if self.processor.do_resize else {}
        scale = size.get("shortest_edge", min(image.shape[1:])) / min(image.shape[1:])
        rows = size.get("height", image.shape[1] * scale) / self.stride[0]
        columns = size.get("width", image.shape[2] * scale) / self.stride[1]
        shrink = min(1.0, (self.max_patches / (rows * columns)) ** 0.5)
        height, width = (max(1, round(n * shrink)) * step for n, step in zip((rows, columns), self.stride, strict=True))
        size = {"height": height, "width": width}
        return self.processor(image, do_resize=True, size=size, return_tensors="pt").pixel_values
