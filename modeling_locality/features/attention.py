"""Where one query attends: in one block, or rolled out through the blocks (arXiv 2005.00928)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.hooks import AttentionCall, Hook, HookedModel
from ..core.errors import UserError
from ..metrics.layout import TokenLayout
from .frames import Frame

_QUERIES_AT_ONCE = 256


def spread(weights: Tensor, layout: TokenLayout, window: int) -> Tensor:
    """Lay one window's (..., tokens) weights on the (..., rows, columns) grid, without those on prefix tokens."""
    maps = weights.new_zeros(*weights.shape[:-1], layout.num_patches + 1)  # padding, at -1, lands in the spare place
    maps[..., layout.members[window]] = weights[..., layout.num_prefix :]
    return maps[..., :-1].unflatten(-1, layout.grid)


def locate_patch(layout: TokenLayout, row: int, column: int) -> tuple[int, int]:
    """Return a patch's window, and its token there."""
    window, place = (layout.members == row * layout.grid[1] + column).nonzero()[0].tolist()
    return window, layout.num_prefix + place


class AttentionMapHook(Hook):
    """Gives (images, heads, rows, columns) probabilities.

    Without a `point`, the query is CLS. Where there is none it is the pooling head, and where the model pools by the
    mean, all patches alike.
    """

    def __init__(self, backbone: Backbone, layer: int, point: Sequence[float] | None, rollout: bool) -> None:
        count = len(backbone.blocks)
        if not -count <= layer < count:
            raise UserError(f"`layer` must be from {-count} to {count - 1}; got {layer}.")
        self.backbone, self.layer, self.point, self.rollout = backbone, layer % count, point, rollout
        self.reads_pooling_head = point is None and not backbone.has_cls and backbone.pooling_attention is not None
        if self.reads_pooling_head and self.layer != count - 1:
            raise UserError("This model has no CLS, and its pooling head reads only the last block. Give a `query`.")
        if rollout and backbone.is_windowed:
            raise UserError("Rollout is undefined for Swin, whose merging layers mix patches outside attention.")
        if rollout and backbone.mixes_tokens_in_mlp:
            raise UserError("Rollout is undefined with Jumbo tokens or a test-time register, which mix tokens in MLPs.")
        self._observer = HookedModel(backbone, [self])

    def __call__(self, pixel_values: Tensor, frames: Sequence[Frame]) -> Tensor:
        self._frames, self._steps = frames, list[Tensor]()
        self._observer(pixel_values)
        if not self.rollout:
            return self._maps.float().cpu()
        weights = self._start
        for step in reversed(self._steps):  # half of a token comes through attention, and half by the residual path
            weights = (weights + weights @ step) / 2
        return spread(weights, self._layout, 0).cpu()

    def _query(self, image: int, layout: TokenLayout) -> tuple[int, int]:
        return (
            (0, 0)
            if self.point is None
            else locate_patch(layout, *self._frames[image].patch_at(self.point, layout.grid))
        )

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        layout, images = call.layout, [slice(index, index + 1) for index in range(call.num_images)]
        if self.rollout and layer <= self.layer:
            self._steps.append(torch.cat([call.logits(one, slice(None)).softmax(-1).mean(2)[0] for one in images]))
        if layer != self.layer or self.reads_pooling_head:
            return
        self._layout, maps = layout, []
        self._start = torch.zeros(len(images), 1, call.key.shape[2], device=call.key.device)
        for index, one in enumerate(images):
            if self.point is None and not layout.has_cls:
                self._start[index, 0, layout.num_prefix :] = 1 / layout.num_patches
                maps.append(_mean_over_patches(call, one))
            else:
                window, token = self._query(index, layout)
                self._start[index, 0, token] = 1
                maps.append(
                    spread(call.logits(one, slice(token, token + 1))[0, window, :, 0].softmax(-1), layout, window)
                )
        self._maps = torch.stack(maps)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        if self.reads_pooling_head and layer == self.layer:
            assert self.backbone.pooling_attention is not None
            weights = self.backbone.pooling_attention(self.backbone.final_norm(hidden_states)).float()
            self._layout, self._start, self._maps = layout, weights.mean(1, keepdim=True), spread(weights, layout, 0)


def _mean_over_patches(call: AttentionCall, image: slice) -> Tensor:
    layout = call.layout
    is_real = (layout.members >= 0).to(call.key.device)[:, None, :, None]
    sums = []
    for start in range(0, is_real.shape[2], _QUERIES_AT_ONCE):
        stop = start + _QUERIES_AT_ONCE
        weights = call.logits(image, slice(layout.num_prefix + start, layout.num_prefix + stop))[0].softmax(-1)
        sums.append((weights * is_real[:, :, start:stop]).sum(2))
    by_window = torch.stack(sums).sum(0) / layout.num_patches
    return torch.stack([spread(weights, layout, window) for window, weights in enumerate(by_window)]).sum(0)


AttentionReader = AttentionMapHook  # MOVED
