"""Measures how far a converted model's outputs are from its source's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core.compat import replaced
from ..core.devices import evaluating, to_model
from ..data.decoding.photos import read_photo
from ..data.sources.demo import read_demo
from ..models import ClassificationModel, LocalityImageProcessor, SegmentationModel


@dataclass
class Drift:
    """The relative L2 change of each output. It is None where the two models have no such output of one shape."""

    patch_tokens: float | None
    pooled: float | None = None
    logits: float | None = None

    @property
    def parts(self) -> dict[str, float]:
        parts = {"patch tokens": self.patch_tokens, "pooled vector": self.pooled, "logits": self.logits}
        return {name: value for name, value in parts.items() if value is not None}

    def __str__(self) -> str:
        moved = ", ".join(f"{name} {value:.2g}" for name, value in self.parts.items())
        return f"Relative change of the outputs on sample photos: {moved}."


def relative_change(before: Tensor, after: Tensor) -> float:
    return float((after.float() - before.float()).norm() / before.float().norm().clamp_min(1e-12))


def sample_pixels(processor: LocalityImageProcessor, num_channels: int) -> Tensor:
    """Return the demo photos as `pixel_values`, with their colour channels repeated up to `num_channels`."""
    photos = [read_photo(record) for record in read_demo("demo:photos").splits["test"]]
    return processor(photos, return_tensors="pt").pixel_values[:, torch.arange(num_channels) % 3]


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32 inside a `with` block. cuDNN uses TF32 by default, which moves outputs by up to 1%."""
    backends: Any = torch.backends
    mkldnn = backends.mkldnn
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        # The global setting comes first. An operation that inherits it is then left alone, and goes on inheriting it.
        for owner in (backends, backends.cuda.matmul, backends.cudnn.conv, mkldnn.matmul, mkldnn.conv):
            if owner.fp32_precision != "ieee":
                stack.enter_context(replaced(owner, "fp32_precision", "ieee"))
        yield


def measure_drift(before: PreTrainedModel, after: PreTrainedModel, pixel_values: Tensor) -> Drift:
    """Compare two of our models on one batch."""
    old = _outputs(before, pixel_values)
    drift = Drift(None)
    for name, new in _outputs(after, pixel_values).items():
        if name in old and old[name].shape == new.shape:
            setattr(drift, name, relative_change(old[name], new))
    return drift


def _outputs(model: PreTrainedModel, pixel_values: Tensor) -> dict[str, Tensor]:
    pixel_values = to_model(pixel_values, model)
    with evaluating(model):
        encoded = model.base_model(pixel_values, return_dict=True)
        patch_tokens = encoded.last_hidden_state[:, model.config.num_prefix_tokens :]
        outputs = {"patch_tokens": patch_tokens, "pooled": encoded.pooler_output}
        if isinstance(model, ClassificationModel):
            outputs["logits"] = model.classifier(encoded.pooler_output)
        elif isinstance(model, SegmentationModel):
            outputs["logits"] = model(pixel_values, upsample_logits=False, return_dict=True).logits
    return outputs
