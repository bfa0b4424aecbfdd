"""Catching the patch features that a model's readout gives."""

from collections.abc import Iterable

from torch import Tensor

from ..backbones.backbone import Backbone, Readout
from ..metrics.layout import TokenLayout
from ..models.readout import read_out
from .observer import Watcher


class BlockPatches(Watcher):
    """Keeps the (images, rows, columns, width) patch tokens of the last block, and of some others after the final norm.

    Blocks count from 1. By default they are those that the model's readout needs.
    """

    def __init__(self, backbone: Backbone, blocks: Iterable[int] | None = None) -> None:
        self.backbone = backbone
        self.readout = backbone.readout or Readout((len(backbone.blocks),))
        self.wanted = set(blocks or self.readout.blocks)
        self.normalized: dict[int, Tensor] = {}

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        self.last = hidden_states[:, layout.num_prefix :].unflatten(1, layout.grid)
        if layer + 1 in self.wanted:
            self.normalized[layer + 1] = self.backbone.final_norm(self.last).float()

    def read(self) -> Tensor:
        return read_out([self.normalized[block] for block in self.readout.blocks], self.readout.smoothing)

    def read_or_last(self) -> Tensor:
        """Return the model's readout, or without one its last block before the final norm."""
        return self.read() if self.backbone.readout else self.last.float()
