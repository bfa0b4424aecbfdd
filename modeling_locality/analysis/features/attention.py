"""Attention maps of one query, either in one block or rolled out through the blocks (arXiv 2005.00928)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backbones.backbone import Backbone
from ...backbones.hooks import AttentionCall, Hook, HookedModel
from ...core.errors import UserError
from ...metrics.layout import TokenLayout
from .frames import Frame

_QUERIES_AT_ONCE = 256


def to_grid(weights: Tensor, layout: TokenLayout, window: int = 0) -> Tensor:
    """Arrange one window's (..., tokens) weights as a (..., rows, columns) map, leaving out the prefix tokens."""
    maps = weights.new_zeros(*weights.shape[:-1], layout.num_patches + 1)  # Padding has index -1, the extra entry.
    maps[..., layout.members[window]] = weights[..., layout.num_prefix :]
    return maps[..., :-1].unflatten(-1, layout.grid)


def locate_patch(layout: TokenLayout, row: int, column: int) -> tuple[int, int]:
    """Return the window that holds a patch, and the patch's token index in that window."""
    window, place = (layout.members == row * layout.grid[1] + column).nonzero()[0].tolist()
    return window, layout.num_prefix + place


class AttentionMapHook(Hook):
    """Runs a batch when called, and returns one query's (images, heads, rows, columns) attention probabilities.

    The query is the patch under `point`, or by default CLS. A model without CLS gives its pooling head's attention,
    and if it has none, the mean of all its patches' attention.
    """

    def __init__(self, backbone: Backbone, layer: int, point: Sequence[float] | None, rollout: bool) -> None:
        depth = len(backbone.blocks)
        if not -depth <= layer < depth:
            raise UserError(f"`layer` must be from {-depth} to {depth - 1}; got {layer}.")
        self.model = HookedModel(backbone, [self])
        self.layer = layer % depth
        self.point = point
        self.rollout = rollout
        self.reads_pooling_head = point is None and not backbone.has_cls and backbone.pooling_attention is not None
        if self.reads_pooling_head and self.layer != depth - 1:
            raise UserError("This model has no CLS, and its pooling head reads only the last block. Give a `query`.")
        if rollout and backbone.is_windowed:
            raise UserError("Rollout is undefined for Swin, whose merging layers mix patches outside attention.")
        if rollout and backbone.mixes_tokens_in_mlp:
            raise UserError("Rollout is undefined with Jumbo tokens or a test-time register, which mix tokens in MLPs.")

    def __call__(self, pixel_values: Tensor, frames: Sequence[Frame]) -> Tensor:
        self._frames = frames
        self._block_attentions: list[Tensor] = []
        self.model(pixel_values)
        if not self.rollout:
            return self._maps.float().cpu()
        weights = self._rollout_start
        for attention in reversed(self._block_attentions):
            weights = (weights + weights @ attention) / 2  # The residual path carries the other half of each token.
        return to_grid(weights, self.model.layouts[self.layer]).cpu()

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        layout = call.layout
        images = [slice(index, index + 1) for index in range(call.num_images)]
        if self.rollout and layer <= self.layer:
            head_means = [call.logits(image, slice(None)).softmax(-1).mean(2)[0] for image in images]
            self._block_attentions.append(torch.cat(head_means))
        if layer != self.layer or self.reads_pooling_head:
            return
        self._rollout_start = torch.zeros(len(images), 1, call.key.shape[2], device=call.key.device)
        maps = []
        for image, frame in zip(images, self._frames, strict=True):
            if self.point is None and not layout.has_cls:
                self._rollout_start[image, 0, layout.num_prefix :] = 1 / layout.num_patches
                maps.append(_mean_over_patches(call, image))
                continue
            window = token = 0
            if self.point is not None:
                window, token = locate_patch(layout, *frame.patch_at(self.point, layout.grid))
            self._rollout_start[image, 0, token] = 1
            logits = call.logits(image, slice(token, token + 1))[0, window, :, 0]
            maps.append(to_grid(logits.softmax(-1), layout, window))
        self._maps = torch.stack(maps)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        backbone = self.model.backbone
        if self.reads_pooling_head and layer == self.layer and backbone.pooling_attention:
            weights = backbone.pooling_attention(backbone.final_norm(hidden_states)).float()
            self._rollout_start = weights.mean(1, keepdim=True)
            self._maps = to_grid(weights, layout)


def _mean_over_patches(call: AttentionCall, image: slice) -> Tensor:
    layout = call.layout
    is_patch = (layout.members >= 0).to(call.key.device)[:, None, :, None]
    sums = []
    for start in range(0, is_patch.shape[2], _QUERIES_AT_ONCE):
        stop = start + _QUERIES_AT_ONCE
        weights = call.logits(image, slice(layout.num_prefix + start, layout.num_prefix + stop))[0].softmax(-1)
        sums.append((weights * is_patch[:, :, start:stop]).sum(2))
    by_window = torch.stack(sums).sum(0) / layout.num_patches
    return torch.stack([to_grid(weights, layout, window) for window, weights in enumerate(by_window)]).sum(0)
