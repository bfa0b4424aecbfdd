"""The Gaussian that each patch of a model with the bias predicts, in every block and head."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...backbones.backbone import Backbone
from ...backbones.hooks import Hook, HookedModel, gaussian_modules
from ...core.devices import precision
from ...core.errors import UserError
from .frames import Frame


@dataclass(repr=False)
class GaussianParameters:
    """A patch adds `strength * exp(-dy^2 / (2 * variance[0]) - dx^2 / (2 * variance[1]))` to its attention logits.

    Attributes:
        variances: (images, blocks, heads, rows, columns, 2) in patches squared: first vertical, and then horizontal.
        strengths: (images, blocks, heads, rows, columns). They include the gate of a model that has one.
        frames: Each image's `name`, its own `size`, and a small `photo`.
    """

    variances: Tensor
    strengths: Tensor
    frames: list[Frame]

    def __repr__(self) -> str:
        return f"GaussianParameters(shape={tuple(self.strengths.shape)})"


class _ParameterHook(Hook):
    def __init__(self) -> None:
        self.variances: dict[int, Tensor] = {}
        self.strengths: dict[int, Tensor] = {}

    def on_gaussians(self, layer: int, variances: Tensor, strengths: Tensor) -> None:
        self.variances[layer] = variances.cpu()
        self.strengths[layer] = strengths.cpu()


def collect_gaussians(
    backbone: Backbone, batches: Iterable[tuple[Tensor, list[Frame]]], bf16: bool
) -> GaussianParameters:
    if not gaussian_modules(backbone.encoder):
        raise UserError("This model has no Gaussian bias. Train one with `use_gaussian_bias`.")
    if backbone.is_windowed:
        raise UserError("Swin's blocks differ in their grids and heads. See its Gaussians in the report of `analyze`.")
    hook = _ParameterHook()
    model = HookedModel(backbone, [hook])
    variances = []
    strengths = []
    frames = []
    for pixel_values, framed in batches:
        with precision(backbone.encoder, bf16):
            model(pixel_values)
        grid = model.layouts[0].grid
        variances.append(torch.stack(list(hook.variances.values()), dim=1).unflatten(3, grid))
        strengths.append(torch.stack(list(hook.strengths.values()), dim=1).unflatten(3, grid))
        frames += framed
    return GaussianParameters(torch.cat(variances), torch.cat(strengths), frames)
