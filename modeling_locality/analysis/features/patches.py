"""A model's patch features, taken after its final LayerNorm and its readout."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...backbones.backbone import Backbone, Readout
from ...backbones.hooks import Hook, HookedModel
from ...core.devices import precision
from ...metrics.layout import TokenLayout
from ...metrics.locality_accumulator import late_layers
from ...metrics.tokens import OutlierRule, token_norms
from ...models import read_out
from .frames import Frame


class PatchBatch(NamedTuple):
    patches: Tensor  # (images, rows, columns, width)
    pooled: Tensor  # (images, width)
    outliers: Tensor  # (images, rows, columns), true where a patch is a high-norm outlier in a later block
    frames: list[Frame]


class PatchHook(Hook):
    """Keeps the (images, rows, columns, width) patch tokens of the latest forward pass.

    Attributes:
        last: The last block's output, before the final LayerNorm.
        normalized: The outputs of the readout's blocks and of `extra_blocks`, counted from 1, after that LayerNorm.
    """

    def __init__(self, backbone: Backbone, extra_blocks: Iterable[int] = ()) -> None:
        self.backbone = backbone
        self.readout = backbone.readout or Readout((len(backbone.blocks),))
        self.blocks = {*self.readout.blocks, *extra_blocks}
        self.normalized: dict[int, Tensor] = {}

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        self.last = hidden_states[:, layout.num_prefix :].unflatten(1, layout.grid)
        if layer + 1 in self.blocks:
            self.normalized[layer + 1] = self.backbone.final_norm(self.last).float()

    def features(self) -> Tensor:
        """Return the model's readout, which by default is the last block after the final LayerNorm."""
        return apply_readout(self.normalized, self.readout)


def apply_readout(normalized: dict[int, Tensor], readout: Readout) -> Tensor:
    return read_out([normalized[block] for block in readout.blocks], readout.smoothing)


class _OutlierHook(Hook):
    def __init__(self) -> None:
        self._by_layer: dict[int, Tensor] = {}

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        norms = token_norms(hidden_states[:, layout.num_prefix :])
        self._by_layer[layer] = OutlierRule()(norms).unflatten(1, layout.grid)

    def outliers(self) -> Tensor:
        """Mark the patches that are outliers in any block of the second half. Of Swin, only the last stage counts."""
        late = late_layers(list(self._by_layer.values()))
        return torch.stack([found for found in late if found.shape == late[-1].shape]).any(0).cpu()


def patch_batches(
    backbone: Backbone, batches: Iterable[tuple[Tensor, list[Frame]]], bf16: bool
) -> Iterator[PatchBatch]:
    """Run the model on each batch, and yield its features on the CPU."""
    patch_hook = PatchHook(backbone)
    outlier_hook = _OutlierHook()
    model = HookedModel(backbone, [patch_hook, outlier_hook])
    for pixel_values, frames in batches:
        with precision(backbone.encoder, bf16):
            pooled = model(pixel_values)
        yield PatchBatch(patch_hook.features().cpu(), pooled.float().cpu().clone(), outlier_hook.outliers(), frames)
