"""Keeps what a classifier saw of one photo, and makes a class's heat map from that when it is asked for."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...backbones.exported import ExportedModel
from ...core.errors import UserError
from ...models import LocalityImageProcessor, resize
from ...transforms.processors import normalize, seen_share
from .heatmaps import gradient_heatmap, sharpen


def has_heatmaps(model: PreTrainedModel) -> bool:
    return model.config.classification_head == "patch" or not isinstance(model, ExportedModel)


def require_heatmaps(model: PreTrainedModel) -> None:
    if not has_heatmaps(model):
        raise UserError("This model's heat maps need gradients, which an export lacks. Predict with its checkpoint.")


@dataclass
class Evidence:
    """One photo's pass through a classifier."""

    model: PreTrainedModel
    processor: LocalityImageProcessor
    pixels: Tensor  # what the model saw: a photo in uint8, which takes a quarter of the memory, or `pixel_values`
    size: tuple[int, int] | None  # the photo's own (height, width), or None for ready `pixel_values`
    likeliest: int
    patch_maps: Tensor | None  # a patch head's (classes, rows, columns) maps
    # The whole photo and the likeliest class's map, which are kept only for writing files.
    picture: tuple[np.ndarray, np.ndarray] | None = None

    def heatmap(self, class_id: int) -> np.ndarray:
        require_heatmaps(self.model)
        pixel_values = self.pixels.cpu() if self.size is None else normalize(self.pixels, self.processor)
        if self.patch_maps is None:
            coarse = gradient_heatmap(self.model, pixel_values, class_id)
        else:
            coarse = self.patch_maps[class_id]
        # A ViT drops the pixels beyond its last whole patch.
        height, width = (count * self.model.base_model.stride for count in coarse.shape)
        sharp = sharpen(coarse, pixel_values[:, :height, :width])
        sharp = F.pad(sharp, (0, pixel_values.shape[2] - sharp.shape[1], 0, pixel_values.shape[1] - sharp.shape[0]))
        return (sharp if self.size is None else self._on_photo(sharp, *self.size)).numpy()

    def _on_photo(self, heatmap: Tensor, height: int, width: int) -> Tensor:
        """Resize a map to the part of the photo that the model saw. What a centre crop left out gets 0."""
        height_share, width_share = seen_share(self.processor, (height, width))
        rows = max(round(height * height_share), 1)
        columns = max(round(width * width_share), 1)
        top = (height - rows) // 2
        left = (width - columns) // 2
        resized = resize(heatmap[None, None], (rows, columns))[0, 0].clamp_(0, 1)
        return F.pad(resized, (left, width - columns - left, top, height - rows - top))
