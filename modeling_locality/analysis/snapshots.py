"""Packs the attention and features of a few photos, small enough to embed in the report's explorer.

The browser rebuilds a head's attention from its 8-bit queries and keys. If a bias is added to their product, or if
the tokens are few, we store the probabilities instead, in 8 bits on a log scale.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.backbone import Backbone
from ..backbones.hooks import AttentionCall, Hook
from ..metrics.layout import TokenLayout
from ..metrics.tokens import OutlierRule, token_norms
from .features.pca import Palette, PatchSample, leading_directions

EXPLORER_BYTES = 10_050_000  # All the models of a report share this budget.
MAX_PHOTOS = 3
MIN_PHOTOS = 2
CODES_PER_NAT = 24  # With this step, the 255 codes reach down to 2e-5 of a row's largest probability.
_SIMILARITY_RANK = 64


@dataclass
class BlockSnapshot:
    """One block's packed arrays, by name, for each photo."""

    layer: int
    layout: TokenLayout
    heads: int
    photos: list[dict[str, np.ndarray]] = field(default_factory=list)


def block_priority(count: int) -> list[int]:
    """Return the blocks in the order of their use to the explorer, so that any first few span the model's depth."""
    order = list(dict.fromkeys([count - 1, 0, (count - 1) * 3 // 4]))  # Outliers peak at about 3/4 of the depth.
    while len(order) < count:
        gaps = np.abs(np.arange(count)[:, None] - order).min(1)
        order.append(int(np.flatnonzero(gaps == gaps.max())[-1]))
    return order


def _rows_in_8_bits(name: str, rows: Tensor) -> dict[str, np.ndarray]:
    scales = rows.abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    return {name: (rows / scales).round().char().cpu().numpy(), f"{name}Scales": scales.float().cpu().numpy()}


def _keeps_probabilities(call: AttentionCall) -> bool:
    return call.mask is not None or call.layout.window is not None or call.key.shape[2] <= 2 * call.key.shape[3]


def _bytes_per_photo(call: AttentionCall, has_gaussians: bool) -> int:
    _, heads, tokens, width = call.key.shape
    per_token = tokens + 4 if _keeps_probabilities(call) else 2 * width + 8
    if has_gaussians:
        per_token += 12
    return len(call.layout.members) * tokens * (heads * per_token + _SIMILARITY_RANK + 11)


def _packed_attention(call: AttentionCall, image: int) -> dict[str, np.ndarray]:
    if _keeps_probabilities(call):
        logs = call.logits(slice(image, image + 1), slice(None))[0].log_softmax(-1)
        peaks = logs.amax(-1, keepdim=True)
        codes = ((peaks - logs) * CODES_PER_NAT).round().clamp_max(255).byte()
        return {"codes": codes.cpu().numpy(), "peaks": peaks.exp().cpu().numpy()}
    query = call.query[image].float() * call.scaling
    key = call.key[image].float()
    # Centring the keys and balancing each channel's scale both reduce rounding errors, and leave the softmax as it is.
    key = key - key.mean(1, keepdim=True)
    balance = ((key.norm(dim=1, keepdim=True) + 1e-6) / (query.norm(dim=1, keepdim=True) + 1e-6)).sqrt()
    return _rows_in_8_bits("queries", query * balance) | _rows_in_8_bits("keys", key / balance)


class SnapshotHook(Hook):
    """Keeps as many blocks of the first photos as `budget` bytes hold."""

    def __init__(self, backbone: Backbone, budget: int) -> None:
        self.backbone = backbone
        self.budget = budget
        self._order = block_priority(len(backbone.blocks))
        self._blocks: dict[int, BlockSnapshot] = {}
        self._features: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._num_photos: int | None = None
        self._gaussians: Tensor | None = None  # the current block's two variances and strength for each patch

    def on_gaussians(self, layer: int, variances: Tensor, strengths: Tensor) -> None:
        self._gaussians = torch.cat([variances, strengths.unsqueeze(-1)], dim=-1)

    def on_attention(self, layer: int, call: AttentionCall) -> None:
        if self._num_photos is None:  # The first block sets the budget, as no later block is larger.
            room = self.budget // _bytes_per_photo(call, self._gaussians is not None)
            self._num_photos = MAX_PHOTOS if room >= MAX_PHOTOS * len(self._order) else MIN_PHOTOS
            self._order = self._order[: room // self._num_photos]
        if layer in self._order:
            block = self._blocks.setdefault(layer, BlockSnapshot(layer, call.layout, call.query.shape[1]))
            wanted = min(call.num_images, self._num_photos - len(block.photos))
            for image in range(wanted):
                arrays = _packed_attention(call, image)
                if self._gaussians is not None:
                    arrays["gaussians"] = self._gaussians.chunk(call.num_images)[image].float().cpu().numpy()
                block.photos.append(arrays)

    def on_block(self, layer: int, hidden_states: Tensor, layout: TokenLayout) -> None:
        if layer not in self._blocks:
            return
        kept = self._features[layer]
        for states in hidden_states[: len(self._blocks[layer].photos) - len(kept), layout.num_prefix :]:
            has_final_width = not self.backbone.is_windowed or layer == len(self.backbone.blocks) - 1
            features = self.backbone.final_norm(states) if has_final_width else F.layer_norm(states, states.shape[1:])
            kept.append((features.float().cpu(), token_norms(states).cpu()))

    def snapshots(self) -> list[BlockSnapshot]:
        for layer, block in self._blocks.items():
            sample = PatchSample()
            grid = (1, *block.layout.grid)
            for features, norms in self._features[layer]:
                sample.add(features.view(*grid, -1), OutlierRule()(norms[None]).view(grid))
            palette = Palette(sample)
            for arrays, (features, norms) in zip(block.photos, self._features[layer], strict=True):
                unit = F.normalize(features)
                basis = leading_directions(unit, min(_SIMILARITY_RANK, *unit.shape))
                arrays |= _rows_in_8_bits("features", unit @ basis)
                arrays |= {"norms": norms.numpy(), "colors": (255 * palette.colors(features)).round().byte().numpy()}
        return [self._blocks[layer] for layer in self._order]
