"""How far two models' outputs are apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.demo import read_demo
from ..data.images import read_photo
from ..inference.devices import evaluating, to_model
from ..models.configuration_base import as_pair


@dataclass(frozen=True)
class Drift:
    """Relative L2 changes. None where the two models have no such output of the same shape."""

    patch_tokens: float
    pooled: float | None
    logits: float | None

    def __str__(self) -> str:
        parts = {"patch tokens": self.patch_tokens, "pooled vector": self.pooled, "logits": self.logits}
        moved = ", ".join(f"{name} {value:.2g}" for name, value in parts.items() if value is not None)
        return f"Relative change of the outputs on three sample photos: {moved}."


def relative_change(before: Tensor, after: Tensor) -> float:
    before, after = before.float().cpu(), after.float().cpu()
    return float((after - before).norm() / before.norm().clamp_min(1e-12))


def sample_pixels(processor: Any, num_channels: int, size: Any = None) -> Tensor:
    photos = [read_photo(record) for record in read_demo("demo:photos").splits["test"]]
    pixels = processor(photos, return_tensors="pt").pixel_values[:, torch.arange(num_channels) % 3]
    return pixels if size is None else F.interpolate(pixels, as_pair(size), mode="bilinear")


def _outputs(model: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    with evaluating(model):
        outputs = model.base_model(to_model(pixel_values, model), return_dict=True)
        logits = model.classifier(outputs.pooler_output) if hasattr(model, "classifier") else None
    return outputs.last_hidden_state[:, model.config.num_prefix_tokens :], outputs.pooler_output, logits


def measure_drift(before: Any, after: Any, pixel_values: Tensor) -> Drift:
    patches, *others = zip(_outputs(before, pixel_values), _outputs(after, pixel_values), strict=True)
    changes = [
        relative_change(old, new) if old is not None and new is not None and old.shape == new.shape else None
        for old, new in others
    ]
    return Drift(relative_change(*patches), *changes)  # type: ignore[arg-type]
