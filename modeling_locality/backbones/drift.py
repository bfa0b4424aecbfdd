"""How far two models' outputs are apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..core.devices import evaluating, to_model
from ..data.decoding.photos import read_photo
from ..data.sources.demo import read_demo
from ..models import LocalityImageProcessor
from ..models.configuration_base import as_pair
from ..models.modeling_base import ClassificationModel, SegmentationModel


@dataclass(frozen=True)
class Drift:
    """Relative L2 changes. None where the two models have no such output of the same shape."""

    patch_tokens: float
    pooled: float | None
    logits: float | None

    @property
    def parts(self) -> dict[str, float]:
        parts = {"patch tokens": self.patch_tokens, "pooled vector": self.pooled, "logits": self.logits}
        return {name: value for name, value in parts.items() if value is not None}

    @property
    def has_moved(self) -> bool:
        return any(value > 1e-4 for value in self.parts.values())

    def __str__(self) -> str:
        moved = ", ".join(f"{name} {value:.2g}" for name, value in self.parts.items())
        return f"Relative change of the outputs on sample photos: {moved}."


def relative_change(before: Tensor, after: Tensor) -> float:
    before, after = before.float().cpu(), after.float().cpu()
    return float((after - before).norm() / before.norm().clamp_min(1e-12))


def sample_pixels(
    processor: LocalityImageProcessor, num_channels: int, size: int | Sequence[int] | None = None
) -> Tensor:
    photos = [read_photo(record) for record in read_demo("demo:photos").splits["test"]]
    pixels = processor(photos, return_tensors="pt").pixel_values[:, torch.arange(num_channels) % 3]
    return pixels if size is None else F.interpolate(pixels, as_pair(size), mode="bilinear")


def _outputs(model: PreTrainedModel, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    with evaluating(model):
        outputs = model.base_model(to_model(pixel_values, model), return_dict=True)
        logits = model.classifier(outputs.pooler_output) if isinstance(model, ClassificationModel) else None
    return outputs.last_hidden_state[:, model.config.num_prefix_tokens :], outputs.pooler_output, logits


def _mask_logits(model: PreTrainedModel, pixel_values: Tensor) -> Tensor:
    with evaluating(model):
        return model(to_model(pixel_values, model), upsample_logits=False, return_dict=True).logits


def _change_if_comparable(before: Tensor | None, after: Tensor | None) -> float | None:
    if before is None or after is None or before.shape != after.shape:
        return None
    return relative_change(before, after)


def measure_drift(before: PreTrainedModel, after: PreTrainedModel, pixel_values: Tensor) -> Drift:
    old_patches, old_pooled, old_logits = _outputs(before, pixel_values)
    new_patches, new_pooled, new_logits = _outputs(after, pixel_values)
    if isinstance(before, SegmentationModel) and isinstance(after, SegmentationModel):
        old_logits, new_logits = _mask_logits(before, pixel_values), _mask_logits(after, pixel_values)
    return Drift(
        relative_change(old_patches, new_patches),
        _change_if_comparable(old_pooled, new_pooled),
        _change_if_comparable(old_logits, new_logits),
    )
