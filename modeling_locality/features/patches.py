"""A model's patch features, after its final LayerNorm and its readout."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..core.devices import precision
from ..metrics.layout import TokenLayout
from ..metrics.locality_accumulator import late_layers
from ..metrics.tokens import OutlierRule, token_norms
from .frames import Frame
from .observer import Observer, Watcher
from .readout import BlockPatches


class PatchBatch(NamedTuple):
    patches: Tensor  # (images, rows, columns, width)
    pooled: Tensor  # (images, width)
    outliers: Tensor  # (images, rows, columns): whether a patch is a high-norm outlier in a later block
    frames: list[Frame]


class _LateOutliers(Watcher):
    def __init__(self, backbone: Backbone) -> None:
        self.rule = OutlierRule()
        self.late = late_layers(list(range(len(backbone.blocks))))
        self.outliers = torch.empty(0)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        if layer not in self.late:
            return
        states = hidden_states[:, layout.num_prefix :]
        found = self.rule(token_norms(states)).unflatten(1, layout.grid)
        is_first = layer == self.late[0] or found.shape != self.outliers.shape  # Swin's grid shrinks
        self.outliers = found if is_first else self.outliers | found


def patch_batches(
    backbone: Backbone, batches: Iterable[tuple[Tensor, list[Frame]]], bf16: bool
) -> Iterator[PatchBatch]:
    readout, late = BlockPatches(backbone), _LateOutliers(backbone)
    observer = Observer(backbone, [readout, late])
    for pixel_values, frames in batches:
        with precision(backbone.encoder, bf16):
            pooled = observer(pixel_values)
        yield PatchBatch(readout.read().cpu(), pooled.float().cpu().clone(), late.outliers.cpu(), frames)
